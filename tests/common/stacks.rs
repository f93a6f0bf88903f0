//! Stacks as rdtrace prints them.

/// A stack, leaf first and without offsets, and its value in an aggregation.
#[derive(Debug, PartialEq)]
pub struct Stack {
    pub frames: Vec<String>,
    pub count: i64,
}

impl Stack {
    /// The frames that are Java's or Python's.
    pub fn managed(&self) -> Vec<&str> {
        self.frames.iter().map(String::as_str).filter(|frame| !frame.contains('`') && *frame != UNWALKABLE).collect()
    }

    pub fn is_whole(&self) -> bool {
        !self.frames.iter().any(|frame| frame == UNWALKABLE)
    }

    /// The frames joined by ` < `, with each run of libc's as one `libc`: which of them have names depends on whether
    /// its debug file is installed.
    pub fn outline(&self) -> String {
        let mut frames: Vec<&str> =
            self.frames.iter().map(|frame| if frame.starts_with("libc.so.6`") { "libc" } else { frame }).collect();
        frames.dedup_by(|a, b| *a == "libc" && *b == "libc");
        frames.join(" < ")
    }
}

pub const UNWALKABLE: &str = "[unwalkable]";

/// The stacks in `text`, each being indented lines up to a blank one or a number. A stack with no number counts 1.
pub fn stacks(text: &str) -> Vec<Stack> {
    let (mut stacks, mut frames) = (Vec::new(), Vec::new());
    for line in text.lines().chain([""]) {
        let (is_indented, line) = (line.starts_with(' '), line.trim());
        let count = line.parse().ok();
        if is_indented && !line.is_empty() && count.is_none() {
            let function = line.rsplit_once("+0x").filter(|_| line.contains('`'));
            frames.push(function.map_or(line, |(function, _)| function).to_owned());
        } else if !frames.is_empty() {
            stacks.push(Stack { frames: std::mem::take(&mut frames), count: count.unwrap_or(1) });
        }
    }
    stacks
}

/// The sum of the counts of the stacks that `wanted` accepts.
pub fn weight(stacks: &[Stack], wanted: impl Fn(&Stack) -> bool) -> i64 {
    stacks.iter().filter(|stack| wanted(stack)).map(|stack| stack.count).sum()
}
