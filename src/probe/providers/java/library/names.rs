//! Lists and sets of names.

const BITS: usize = 1 << 19;

/// The names in a list, which has a NUL after each.
pub fn each(mut list: &[u8]) -> impl Iterator<Item = &[u8]> {
    core::iter::from_fn(move || {
        let (name, rest) = list.split_at_checked(list.iter().position(|&byte| byte == 0)?)?;
        list = rest.get(1..)?;
        Some(name)
    })
}

/// FNV-1a, with its high bits mixed into the low ones.
pub fn hash(name: &[u8]) -> u64 {
    let hash = name
        .iter()
        .fold(0xcbf2_9ce4_8422_2325, |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
    (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 4
}

/// A Bloom filter, which needs no allocation. A class that it wrongly holds is retransformed to what it already was.
pub struct Set([u8; BITS / 8]);

impl Set {
    pub const EMPTY: Set = Set([0; BITS / 8]);

    fn bits(name: &[u8]) -> [usize; 3] {
        let hash = hash(name);
        [0, 20, 40].map(|shift| (hash >> shift) as usize)
    }

    pub fn clear(&mut self) {
        self.0.fill(0);
    }

    pub fn insert(&mut self, name: &[u8]) {
        Set::bits(name).into_iter().for_each(|bit| self.0[bit % BITS / 8] |= 1 << (bit % 8));
    }

    pub fn contains(&self, name: &[u8]) -> bool {
        Set::bits(name).into_iter().all(|bit| self.0[bit % BITS / 8] >> (bit % 8) & 1 != 0)
    }
}
