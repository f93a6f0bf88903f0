//! The class that holds the library's native methods. They are all hidden, which keeps them out of stack traces.
//!
//! Fetching a string through JNI costs more than all the rest of a firing. So one method is bytecode, which passes the
//! characters of a short string as numbers. It calls nothing that could have a probe.

use super::pool::Pool;
use super::{MAGIC, put, put_sized};
use crate::probe::providers::java::protocol::{LONG_STRING, METHOD, SHAPES, SHORT_STRING, STRING_SHAPE, STRING_WORDS};
use crate::runtime::hotspot::StringLayout;

/// Its code needs no stack map.
const JAVA_5: u16 = 49;
const PUBLIC_FINAL_SUPER_SYNTHETIC: u16 = 0x1031;
const PRIVATE_STATIC_FINAL: u16 = 0x001a;
const PUBLIC_STATIC: u16 = 0x0009;
const STATIC: u16 = 0x0008;
const NATIVE: u16 = 0x0100;
const UNSAFE: &[u8] = b"jdk/internal/misc/Unsafe";
const UNSAFE_TYPE: &[u8] = b"Ljdk/internal/misc/Unsafe;";

const LCONST_0: u8 = 0x09;
const SIPUSH: u8 = 0x11;
const ILOAD_0: u8 = 0x1a;
const ILOAD_3: u8 = 0x1d;
const ALOAD_1: u8 = 0x2b;
const ALOAD_2: u8 = 0x2c;
const ISTORE_3: u8 = 0x3e;
const ASTORE_2: u8 = 0x4d;
const I2L: u8 = 0x85;
const IFNE: u8 = 0x9a;
const IF_ICMPGE: u8 = 0xa2;
const IF_ICMPLE: u8 = 0xa4;
const GOTO: u8 = 0xa7;
const RETURN: u8 = 0xb1;
const GETSTATIC: u8 = 0xb2;
const PUTSTATIC: u8 = 0xb3;
const INVOKEVIRTUAL: u8 = 0xb6;
const INVOKESTATIC: u8 = 0xb8;
const ARRAYLENGTH: u8 = 0xbe;
const CHECKCAST: u8 = 0xc0;
const IFNULL: u8 = 0xc6;

fn with(opcode: u8, operand: u16) -> Vec<u8> {
    [opcode].into_iter().chain(operand.to_be_bytes()).collect()
}

/// `test`, which ends in the opcode of a branch, and then `skipped`, which the branch jumps over.
fn unless(mut test: Vec<u8>, skipped: Vec<u8>) -> Vec<u8> {
    put(&mut test, &[3 + skipped.len() as u16]);
    [test, skipped].concat()
}

/// The code that passes a short string of one-byte characters and returns. For any other, it runs on past its end.
///
/// Its local variables are the token, the string, its array and the array's length. It reads whole, aligned words, and
/// only those that hold part of the array.
fn pass_short_string(class: &[u8], field: u16, layout: StringLayout, pool: &mut Pool) -> Vec<u8> {
    let (first, skip) = (layout.elements & !7, layout.elements % 8);
    let mut read = |object: u8, offset: u16, name: &[u8], result: &str| {
        let method = pool.add_method(UNSAFE, name, format!("(Ljava/lang/Object;J){result}").as_bytes());
        [with(GETSTATIC, field), vec![object], with(SIPUSH, offset), vec![I2L], with(INVOKEVIRTUAL, method)].concat()
    };
    let mut call = [vec![ILOAD_0, ILOAD_3], with(SIPUSH, skip)].concat();
    for start in (0..8 * STRING_WORDS as u16).step_by(8) {
        let is_past_end = [vec![ILOAD_3], with(SIPUSH, start.wrapping_sub(skip)), vec![IF_ICMPLE]].concat();
        call.extend(unless(is_past_end, [read(ALOAD_2, first + start, b"getLong", "J"), with(GOTO, 4)].concat()));
        call.push(LCONST_0);
    }
    let (coder, array) = (
        read(ALOAD_1, layout.coder, b"getByte", "B"),
        read(ALOAD_1, layout.value, b"getReference", "Ljava/lang/Object;"),
    );
    call.extend(with(INVOKESTATIC, pool.add_method(class, SHORT_STRING.0.to_bytes(), SHORT_STRING.1.to_bytes())));
    call.push(RETURN);
    let length =
        [with(CHECKCAST, pool.add_class(b"[B")), vec![ASTORE_2, ALOAD_2, ARRAYLENGTH, ISTORE_3, ILOAD_3]].concat();
    let is_long = [array, length, with(SIPUSH, 8 * STRING_WORDS as u16 - skip), vec![IF_ICMPGE]].concat();
    unless(vec![ALOAD_1, IFNULL], unless([coder, vec![IFNE]].concat(), unless(is_long, call)))
}

fn method(access: u16, (name, descriptor): (&[u8], &[u8]), code: Option<Vec<u8>>, pool: &mut Pool) -> Vec<u8> {
    let texts = [name, descriptor, b"RuntimeVisibleAnnotations", b"Ljdk/internal/vm/annotation/Hidden;", b"Code"];
    let ([name, descriptor, annotations, hidden, code_name], mut out) =
        (texts.map(|text| pool.add_text(text)), Vec::new());
    put(&mut out, &[access, name, descriptor, 1 + u16::from(code.is_some()), annotations, 0, 6, 1, hidden, 0]);
    if let Some(code) = code {
        let mut body = Vec::new();
        put(&mut body, &[2 * STRING_WORDS as u16 + 8, 4]);
        put_sized(&mut body, &code);
        put(&mut body, &[0, 0]);
        put(&mut out, &[code_name]);
        put_sized(&mut out, &body);
    }
    out
}

/// The class file. Without the `layout` of a string, every one is fetched through JNI.
pub fn class_of_natives(name: &str, layout: Option<StringLayout>) -> Vec<u8> {
    let (name, pool) = (name.as_bytes(), &mut Pool::default());
    let field = pool.add_field(name, b"memory", UNSAFE_TYPE);
    let get = with(INVOKESTATIC, pool.add_method(UNSAFE, b"getUnsafe", &[b"()", UNSAFE_TYPE].concat()));
    let initializer = [get, with(PUTSTATIC, field), vec![RETURN]].concat();
    let mut string = layout.map_or(Vec::new(), |layout| pass_short_string(name, field, layout, pool));
    let long = with(INVOKESTATIC, pool.add_method(name, LONG_STRING.0.to_bytes(), LONG_STRING.1.to_bytes()));
    string.extend([vec![ILOAD_0, ALOAD_1], long, vec![RETURN]].concat());

    let mut methods = vec![
        method(STATIC, (b"<clinit>", b"()V"), Some(initializer), pool),
        method(PUBLIC_STATIC, (METHOD.to_bytes(), STRING_SHAPE.0.to_bytes()), Some(string), pool),
    ];
    for (name, descriptor) in SHAPES.map(|shape| (METHOD, shape.0)).into_iter().chain([SHORT_STRING, LONG_STRING]) {
        methods.push(method(PUBLIC_STATIC | NATIVE, (name.to_bytes(), descriptor.to_bytes()), None, pool));
    }
    let classes = [PUBLIC_FINAL_SUPER_SYNTHETIC, pool.add_class(name), pool.add_class(b"java/lang/Object"), 0];
    let fields = [1, PRIVATE_STATIC_FINAL, pool.add_text(b"memory"), pool.add_text(UNSAFE_TYPE), 0];
    let mut out = MAGIC.to_be_bytes().to_vec();
    put(&mut out, &[0, JAVA_5]);
    pool.write(&mut out);
    put(&mut out, &[&classes[..], &fields, &[methods.len() as u16]].concat());
    out.extend(methods.concat());
    put(&mut out, &[0]);
    out
}
