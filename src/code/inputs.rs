//! `data` and `inputs`: what is put where before a call.

use std::fmt;
use std::sync::Arc;

use iced_x86::Register;
use perfql_base::{Result, Value, expand_home, fail, failure};
pub use perfql_explore::ARGUMENT_REGISTERS;

pub const STACK_ARGUMENTS: usize = 26;

/// Where a value goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Slot {
    /// A general, `xmm` or `ymm` register, as wide as the key named it.
    Register(Register),
    /// The n-th argument on the stack, from 0.
    Stack(usize),
    Address(u64),
    Variable(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Key {
    pub spelling: String,
    pub slot: Slot,
}

/// One value for each of some keys. A value may be large, so it is shared.
pub type Assignment = Vec<(Key, Arc<Value>)>;

/// The path in `{file: 'PATH'}`, which stands for the bytes of that file.
pub fn file_of(value: &Value) -> Option<&str> {
    path_in(value, "file")
}

fn path_in<'a>(value: &'a Value, field: &str) -> Option<&'a str> {
    match value {
        Value::Struct(fields) => match &fields[..] {
            [(name, Value::Text(path))] if name.eq_ignore_ascii_case(field) => Some(path),
            _ => None,
        },
        _ => None,
    }
}

/// Whether a general register gets a pointer to the value, and not the value itself.
pub fn is_buffer(value: &Value) -> bool {
    matches!(value, Value::Text(_) | Value::Bytes(_)) || file_of(value).is_some()
}

/// The values that some keys take.
#[derive(Clone, Debug)]
pub struct Sweep {
    pub keys: Vec<Key>,
    /// For each key.
    pub values: Vec<Vec<Arc<Value>>>,
    /// The n-th values of all keys go together, as in a list of structs; otherwise every combination is made.
    zipped: bool,
}

impl Slot {
    pub fn overlaps(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Register(a), Self::Register(b)) => a.full_register() == b.full_register(),
            _ => self == other,
        }
    }
}

impl Key {
    pub fn of(register: Register) -> Self {
        Self { spelling: format!("{register:?}").to_lowercase(), slot: Slot::Register(register) }
    }

    pub fn parse(spelling: &str) -> Result<Self> {
        let lower = spelling.to_lowercase();
        let number = |prefix: &str, radix| u64::from_str_radix(lower.strip_prefix(prefix)?, radix).ok();
        let slot = match (register_named(&lower), number("arg", 10), number("0x", 16)) {
            (Some(register), ..) if register.full_register() == Register::RSP => {
                fail!(
                    "{spelling} cannot be given: the stack must be real, to return through. Use arg6 and up for stack arguments"
                )
            }
            (Some(register), ..) if register.is_gpr() && !matches!(lower.as_str(), "ah" | "bh" | "ch" | "dh") => {
                Slot::Register(register)
            }
            (Some(register), ..) if (register.is_xmm() || register.is_ymm()) && register.number() < 16 => {
                Slot::Register(register)
            }
            (Some(_), ..) => {
                fail!("{spelling} cannot be given; the registers are the general ones, xmm0 to xmm15 and ymm0 to ymm15")
            }
            (_, Some(index @ 0..6), _) => Slot::Register(ARGUMENT_REGISTERS[index as usize]),
            (_, Some(index), _) if index < 6 + STACK_ARGUMENTS as u64 => Slot::Stack(index as usize - 6),
            (_, Some(_), _) => fail!("{spelling} cannot be given; the last argument is arg{}", 5 + STACK_ARGUMENTS),
            (.., Some(address)) => Slot::Address(address),
            _ => return Ok(Self { spelling: spelling.into(), slot: Slot::Variable(spelling.into()) }),
        };
        Ok(Self { spelling: lower, slot })
    }

    /// The value in the form that its column has: an integer is signed.
    fn checked(&self, value: &Value) -> Result<Value> {
        let name = &self.spelling;
        let register = if let Slot::Register(register) = self.slot { register } else { Register::None };
        let bits = if register.is_gpr() { 8 * register.size() as u32 } else { 64 };
        if let Some(path) = path_in(value, "size_of") {
            let file = expand_home(path).metadata().map_err(|error| failure!("cannot read {path}: {error}"))?;
            return self.checked(&Value::Integer(file.len().into()));
        }
        match value {
            _ if file_of(value).is_some() => match self.slot {
                Slot::Register(_) if register.is_gpr64() => Ok(value.clone()),
                Slot::Stack(_) | Slot::Variable(_) => Ok(value.clone()),
                _ => fail!("{name} cannot point to a file; give it to an argument or a variable"),
            },
            Value::Boolean(flag) => Ok(Value::Integer((*flag).into())),
            Value::Integer(number) if (-(1 << (bits - 1))..1 << bits).contains(number) => {
                Ok(Value::Integer((*number as i64).into()))
            }
            Value::Integer(number) => fail!("{number} does not fit in {name}, which has {bits} bits"),
            Value::Double(_) | Value::Float(_) if register.is_gpr() => {
                fail!(
                    "{name} is an integer register, and {value} is not an integer. Floating-point arguments go in xmm0 to xmm7"
                )
            }
            Value::Text(_) | Value::Bytes(_) if bits < 64 => {
                fail!("{name} is too small for a pointer to text or bytes")
            }
            Value::Text(_) if register.is_vector_register() => fail!("{name} takes a number or bytes, not text"),
            Value::Bytes(bytes) if register.is_vector_register() && bytes.len() > register.size() => {
                fail!("{name} holds {} bytes, not {}", register.size(), bytes.len())
            }
            Value::Double(_) | Value::Float(_) | Value::Text(_) | Value::Bytes(_) => Ok(value.clone()),
            _ => fail!(
                "{name} must be a number, text, bytes, {{file: 'PATH'}} or {{size_of: 'PATH'}}, or a list of those, not {value}"
            ),
        }
    }
}

/// The whole register once it is given a number: zeros above a narrow integer, and a fraction in every lane.
pub fn register_contents(register: Register, value: &Value) -> Vec<u8> {
    let is_in_lanes = matches!(value, Value::Double(_) | Value::Float(_));
    let mut bytes = value.bytes().repeat(if is_in_lanes { 8 } else { 1 });
    let (kept, size) = if register.is_gpr() { (register.size(), 8) } else { (32, 32) };
    bytes.truncate(kept);
    bytes.resize(size, 0);
    bytes
}

/// What a global variable holds when it is given a value.
pub enum Contents {
    Bytes(Vec<u8>),
    /// The address of the value's bytes.
    Pointer,
}

/// A symbol has a size but no type, so the size decides.
pub fn variable_contents(name: &str, size: usize, value: &Value) -> Result<Contents> {
    let fits = |number: i128| size >= 8 || (-(1 << (8 * size - 1))..1 << (8 * size)).contains(&number);
    Ok(Contents::Bytes(match (value, size) {
        (Value::Text(_) | Value::Struct(_), 8) => return Ok(Contents::Pointer),
        (Value::Bytes(bytes), 8) if bytes.len() != 8 => return Ok(Contents::Pointer),
        (Value::Integer(number), 1..=8) if fits(*number) => value.bytes()[..size].into(),
        (Value::Double(number), 4) => (*number as f32).to_le_bytes().into(),
        (Value::Float(number), 8) => f64::from(*number).to_le_bytes().into(),
        (Value::Double(_), 8) | (Value::Float(_), 4) => value.bytes(),
        (Value::Text(_) | Value::Bytes(_), _) if value.bytes().len() <= size => value.bytes(),
        _ => {
            let value = describe_value(value);
            fail!("the variable {name} has {size} bytes, which {value} does not fit; give an array or struct as bytes")
        }
    }))
}

fn register_named(name: &str) -> Option<Register> {
    // iced calls `r8b` `r8l`.
    let name =
        name.strip_suffix('b').filter(|stem| stem.starts_with('r')).map_or(name.to_owned(), |stem| format!("{stem}l"));
    let can_be_meant = |register: &Register| register.is_gpr() || register.is_vector_register() || register.is_ip();
    Register::values().filter(can_be_meant).find(|register| format!("{register:?}").eq_ignore_ascii_case(&name))
}

impl Sweep {
    /// From a struct of values or lists, or from a list of structs that have the same keys.
    pub fn parse<'a>(argument: &str, value: &'a Value) -> Result<Self> {
        let fields_of = |value: &'a Value| match value {
            Value::Struct(fields) => Ok(fields),
            _ => {
                Err(failure!("{argument} must be a struct such as {{arg0: [1, 2]}}, or a list of structs, not {value}"))
            }
        };
        let zipped = matches!(value, Value::List(_));
        let structs = value.items().iter().map(fields_of).collect::<Result<Vec<_>>>()?;
        let Some(first) = structs.first() else { fail!("{argument} is an empty list") };
        let mut sweep = Self { keys: Vec::new(), values: Vec::new(), zipped };
        for (spelling, given) in *first {
            let key = Key::parse(spelling)?;
            if let Some(earlier) = sweep.keys.iter().find(|earlier| earlier.slot.overlaps(&key.slot)) {
                fail!("in {argument}, {} and {} are the same input", earlier.spelling, key.spelling);
            }
            let in_each = structs.iter().map(|fields| match fields.iter().find(|(name, _)| name == spelling) {
                Some((_, value)) if fields.len() == first.len() => Ok(value),
                _ => Err(failure!("the structs of {argument} must all have the same keys")),
            });
            let given: Vec<&Value> =
                if zipped { in_each.collect::<Result<_>>()? } else { given.items().iter().collect() };
            let values = given.into_iter().map(|value| key.checked(value)).collect::<Result<_>>()?;
            sweep.values.push(of_one_type(&key, values)?.into_iter().map(Arc::new).collect());
            sweep.keys.push(key);
        }
        Ok(sweep)
    }

    pub fn count(&self) -> usize {
        let lengths = self.values.iter().map(Vec::len);
        if self.zipped { lengths.max().unwrap_or(1) } else { lengths.fold(1, usize::saturating_mul) }
    }

    /// The first key changes slowest.
    pub fn combinations(&self) -> Vec<Assignment> {
        let combination = |mut number: usize| {
            let mut assignment = Assignment::new();
            for (key, values) in self.keys.iter().zip(&self.values).rev() {
                assignment.insert(0, (key.clone(), values[number % values.len()].clone()));
                number /= if self.zipped { 1 } else { values.len() };
            }
            assignment
        };
        (0..self.count()).map(combination).collect()
    }
}

/// A key's values make one column. In a vector register, and beside other fractions, an integer means a double.
fn of_one_type(key: &Key, mut values: Vec<Value>) -> Result<Vec<Value>> {
    let is_vector = matches!(key.slot, Slot::Register(register) if register.is_vector_register());
    if is_vector || values.iter().any(|value| matches!(value, Value::Double(_))) {
        for value in &mut values {
            if let Value::Integer(number) = *value {
                *value = Value::Double(number as f64);
            }
        }
    }
    match values.first().map(std::mem::discriminant) {
        None => fail!("{} is an empty list", key.spelling),
        Some(kind) if values.iter().any(|value| std::mem::discriminant(value) != kind) => {
            fail!("the values of {} must all be of one type", key.spelling)
        }
        Some(_) => Ok(values),
    }
}

/// Long lists and values are cut short in the `inputs` column.
const SHOWN: usize = 32;

fn describe_value(value: &Value) -> String {
    let start = match value {
        Value::Text(text) => Value::Text(text.chars().take(2 * SHOWN).collect()),
        Value::Bytes(bytes) => Value::Bytes(bytes.iter().take(SHOWN).copied().collect()),
        other => return other.to_string(),
    };
    match start.to_string() {
        text if text.chars().count() > 2 * SHOWN => format!("{}...", text.chars().take(2 * SHOWN).collect::<String>()),
        text => text,
    }
}

fn describe_list<T>(items: &[T], describe: impl Fn(&T) -> String) -> String {
    let more = (items.len() > SHOWN).then(|| format!("... {} more", items.len() - SHOWN));
    format!("[{}]", items.iter().take(SHOWN).map(describe).chain(more).collect::<Vec<_>>().join(", "))
}

fn describe_struct<'a>(fields: impl Iterator<Item = (&'a Key, String)>) -> String {
    format!("{{{}}}", fields.map(|(key, value)| format!("{}: {value}", key.spelling)).collect::<Vec<_>>().join(", "))
}

/// As a list of structs, which `inputs` takes again.
pub fn describe_pool(inputs: &[Assignment]) -> String {
    describe_list(inputs, |input| describe_struct(input.iter().map(|(key, value)| (key, describe_value(value)))))
}

impl fmt::Display for Sweep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lists = self
            .keys
            .iter()
            .zip(&self.values)
            .map(|(key, values)| (key, describe_list(values, |value| describe_value(value))));
        f.write_str(&if self.zipped { describe_pool(&self.combinations()) } else { describe_struct(lists) })
    }
}
