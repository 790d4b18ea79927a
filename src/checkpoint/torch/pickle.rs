//! Parses a pickled state dict without running any code. It accepts only the few globals that describe tensors.
//!
//! Tuples and dicts are stored in flat lists, and values refer to them by index. Memory use is therefore linear in the
//! pickle's length, however deeply it nests or repeats its parts.

use std::collections::{BTreeMap, HashMap};

use safetensors::Dtype;

/// The size limit for a pickle. Each tensor takes about 150 bytes in it, and a draft model has a few dozen tensors.
const MAX_BYTES: usize = 1 << 20;
const MAX_DIMENSIONS: usize = 8;
const DAMAGED: &str = "its pickle is damaged";
const NO_STATE_DICT: &str = "its pickle is not a dict of tensors by name";

/// The opcodes of protocol 2 that a state dict has, under the names that Python gives them.
mod opcode {
    pub const PROTO: u8 = 0x80;
    pub const STOP: u8 = b'.';
    pub const MARK: u8 = b'(';
    pub const NONE: u8 = b'N';
    pub const NEWTRUE: u8 = 0x88;
    pub const NEWFALSE: u8 = 0x89;
    pub const BININT: u8 = b'J';
    pub const BININT1: u8 = b'K';
    pub const BININT2: u8 = b'M';
    pub const LONG1: u8 = 0x8a;
    pub const BINUNICODE: u8 = b'X';
    pub const GLOBAL: u8 = b'c';
    pub const EMPTY_TUPLE: u8 = b')';
    pub const TUPLE: u8 = b't';
    pub const TUPLE1: u8 = 0x85;
    pub const TUPLE3: u8 = 0x87;
    pub const EMPTY_DICT: u8 = b'}';
    pub const SETITEM: u8 = b's';
    pub const SETITEMS: u8 = b'u';
    pub const BINPUT: u8 = b'q';
    pub const LONG_BINPUT: u8 = b'r';
    pub const BINGET: u8 = b'h';
    pub const LONG_BINGET: u8 = b'j';
    pub const BINPERSID: u8 = b'Q';
    pub const REDUCE: u8 = b'R';
    pub const BUILD: u8 = b'b';
}

#[derive(Clone, Copy)]
pub struct Storage<'a> {
    /// The name of the zip record that holds the values.
    pub key: &'a str,
    pub dtype: Dtype,
}

/// A tensor as its pickle describes it. The offset and the strides are in elements, not bytes.
pub struct View<'a> {
    pub storage: Storage<'a>,
    pub offset: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

#[derive(Clone, Copy)]
enum Value<'a> {
    /// `None` or a boolean, neither of which affects a tensor's values.
    Unused,
    Count(usize),
    Text(&'a str),
    Tuple(usize),
    Dict(usize),
    OrderedDictClass,
    RebuildTensor,
    RebuildParameter,
    StorageClass(Dtype),
    Storage(Storage<'a>),
    /// A tensor, given by the index of the tuple of arguments to `_rebuild_tensor_v2`.
    Tensor(usize),
}

#[derive(Default)]
struct Reader<'a> {
    rest: &'a [u8],
    stack: Vec<Value<'a>>,
    /// The stack's length at each open mark.
    marks: Vec<usize>,
    memo: HashMap<usize, Value<'a>>,
    tuples: Vec<Vec<Value<'a>>>,
    /// Each dict is a flat list of alternating keys and values.
    dicts: Vec<Vec<Value<'a>>>,
}

pub fn read_state_dict(pickle: &[u8]) -> Result<BTreeMap<&str, View<'_>>, String> {
    if pickle.len() > MAX_BYTES {
        return Err(format!("its pickle has more than {MAX_BYTES} bytes, which no drafter needs"));
    }
    let mut reader = Reader { rest: pickle, ..Reader::default() };
    loop {
        match reader.take(1)?[0] {
            opcode::STOP => break,
            other => reader.step(other)?,
        }
    }
    let Value::Dict(dict) = reader.pop()? else { return Err(NO_STATE_DICT.to_owned()) };
    let mut views = BTreeMap::new();
    for item in reader.dicts[dict].chunks(2) {
        let &[Value::Text(name), Value::Tensor(arguments)] = item else { return Err(NO_STATE_DICT.to_owned()) };
        let view = reader.view(arguments).ok_or_else(|| format!("{name}: it is not a plain tensor"))?;
        if views.insert(name, view).is_some() {
            return Err(format!("{name}: the pickle has this tensor twice"));
        }
    }
    Ok(views)
}

impl<'a> Reader<'a> {
    fn step(&mut self, code: u8) -> Result<(), String> {
        match code {
            opcode::PROTO => {
                let protocol = self.unsigned(1)?;
                if protocol != 2 {
                    return Err(format!("its pickle has protocol {protocol}; only PyTorch's default of 2 is read"));
                }
            }
            opcode::MARK => self.marks.push(self.stack.len()),
            opcode::BINPUT | opcode::LONG_BINPUT => {
                let slot = self.unsigned(if code == opcode::BINPUT { 1 } else { 4 })?;
                self.memo.insert(slot, *self.stack.last().ok_or(DAMAGED)?);
            }
            opcode::SETITEM | opcode::SETITEMS => {
                let items = if code == opcode::SETITEM { self.pop_last(2)? } else { self.pop_marked()? };
                match self.stack.last() {
                    Some(&Value::Dict(dict)) if items.len().is_multiple_of(2) => self.dicts[dict].extend(items),
                    _ => return Err(DAMAGED.to_owned()),
                }
            }
            // `BUILD` sets a dict's attributes. They hold only module versions, so we discard them.
            opcode::BUILD => {
                self.pop()?;
                if !matches!(self.stack.last(), Some(Value::Dict(_))) {
                    return Err(NO_STATE_DICT.to_owned());
                }
            }
            _ => {
                let value = self.value(code)?;
                self.stack.push(value);
            }
        }
        Ok(())
    }

    /// Executes an opcode that pushes a value, and returns that value.
    fn value(&mut self, code: u8) -> Result<Value<'a>, String> {
        Ok(match code {
            opcode::NONE | opcode::NEWTRUE | opcode::NEWFALSE => Value::Unused,
            opcode::BININT1 => Value::Count(self.unsigned(1)?),
            opcode::BININT2 => Value::Count(self.unsigned(2)?),
            opcode::BININT => Value::Count(self.not_negative(4)?),
            opcode::LONG1 => {
                let length = self.unsigned(1)?;
                Value::Count(self.not_negative(length)?)
            }
            opcode::BINUNICODE => {
                let length = self.unsigned(4)?;
                Value::Text(self.text(length)?)
            }
            opcode::GLOBAL => {
                let module = self.line()?;
                global(module, self.line()?)?
            }
            opcode::EMPTY_TUPLE => self.new_tuple(Vec::new()),
            opcode::TUPLE => {
                let items = self.pop_marked()?;
                self.new_tuple(items)
            }
            opcode::TUPLE1..=opcode::TUPLE3 => {
                let items = self.pop_last(usize::from(code - opcode::TUPLE1) + 1)?;
                self.new_tuple(items)
            }
            opcode::EMPTY_DICT => self.new_dict(),
            opcode::BINGET | opcode::LONG_BINGET => {
                let slot = self.unsigned(if code == opcode::BINGET { 1 } else { 4 })?;
                *self.memo.get(&slot).ok_or(DAMAGED)?
            }
            opcode::BINPERSID => {
                let id = self.pop_tuple()?;
                let [Value::Text("storage"), Value::StorageClass(dtype), Value::Text(key), ..] = self.tuples[id][..]
                else {
                    return Err(DAMAGED.to_owned());
                };
                Value::Storage(Storage { key, dtype })
            }
            opcode::REDUCE => self.reduce()?,
            _ => return Err(format!("{NO_STATE_DICT}: it has the opcode {code:#04x}")),
        })
    }

    /// Handles `REDUCE` by returning a value that describes the call's result, without making the call.
    fn reduce(&mut self) -> Result<Value<'a>, &'static str> {
        let arguments = self.pop_tuple()?;
        let function = self.pop()?;
        match (function, self.tuples[arguments].first().copied()) {
            (Value::OrderedDictClass, None) => Ok(self.new_dict()),
            (Value::RebuildTensor, _) => Ok(Value::Tensor(arguments)),
            (Value::RebuildParameter, Some(tensor @ Value::Tensor(_))) => Ok(tensor),
            _ => Err(NO_STATE_DICT),
        }
    }

    /// Reads the arguments of `_rebuild_tensor_v2`. The last two matter only for training. We refuse a seventh, because
    /// it would mark the values as negated or conjugated.
    fn view(&self, arguments: usize) -> Option<View<'a>> {
        let [Value::Storage(storage), Value::Count(offset), shape, strides, _, _] = self.tuples[arguments][..] else {
            return None;
        };
        let view = View { storage, offset, shape: self.counts(shape)?, strides: self.counts(strides)? };
        (view.shape.len() == view.strides.len()).then_some(view)
    }

    fn counts(&self, tuple: Value) -> Option<Vec<usize>> {
        let Value::Tuple(tuple) = tuple else { return None };
        let items = Some(&self.tuples[tuple]).filter(|items| items.len() <= MAX_DIMENSIONS)?;
        items.iter().map(|&item| if let Value::Count(count) = item { Some(count) } else { None }).collect()
    }

    fn new_tuple(&mut self, items: Vec<Value<'a>>) -> Value<'a> {
        self.tuples.push(items);
        Value::Tuple(self.tuples.len() - 1)
    }

    fn new_dict(&mut self) -> Value<'a> {
        self.dicts.push(Vec::new());
        Value::Dict(self.dicts.len() - 1)
    }

    fn pop(&mut self) -> Result<Value<'a>, &'static str> {
        self.stack.pop().ok_or(DAMAGED)
    }

    fn pop_tuple(&mut self) -> Result<usize, &'static str> {
        if let Value::Tuple(tuple) = self.pop()? { Ok(tuple) } else { Err(DAMAGED) }
    }

    fn pop_last(&mut self, count: usize) -> Result<Vec<Value<'a>>, &'static str> {
        let first = self.stack.len().checked_sub(count).ok_or(DAMAGED)?;
        Ok(self.stack.drain(first..).collect())
    }

    fn pop_marked(&mut self) -> Result<Vec<Value<'a>>, &'static str> {
        let mark = self.marks.pop().ok_or(DAMAGED)?;
        let count = self.stack.len().checked_sub(mark).ok_or(DAMAGED)?;
        self.pop_last(count)
    }

    fn take(&mut self, length: usize) -> Result<&'a [u8], &'static str> {
        let (taken, rest) = self.rest.split_at_checked(length).ok_or(DAMAGED)?;
        self.rest = rest;
        Ok(taken)
    }

    fn unsigned(&mut self, length: usize) -> Result<usize, &'static str> {
        let append = |high: usize, &byte: &u8| high.checked_mul(256).map(|high| high + usize::from(byte));
        self.take(length)?.iter().rev().try_fold(0, append).ok_or(DAMAGED)
    }

    /// Reads a signed integer and fails if it is negative, since no size, stride or offset can be.
    fn not_negative(&mut self, length: usize) -> Result<usize, &'static str> {
        let is_negative = self.rest.get(..length).and_then(|bytes| bytes.last()).is_some_and(|&high| high >= 0x80);
        if is_negative { Err(DAMAGED) } else { self.unsigned(length) }
    }

    fn text(&mut self, length: usize) -> Result<&'a str, &'static str> {
        std::str::from_utf8(self.take(length)?).map_err(|_| DAMAGED)
    }

    fn line(&mut self) -> Result<&'a str, &'static str> {
        let length = self.rest.iter().position(|&byte| byte == b'\n').ok_or(DAMAGED)?;
        Ok(&self.text(length + 1)?[..length])
    }
}

fn global(module: &str, name: &str) -> Result<Value<'static>, String> {
    Ok(match (module, name) {
        ("collections", "OrderedDict") => Value::OrderedDictClass,
        ("torch._utils", "_rebuild_tensor_v2") => Value::RebuildTensor,
        ("torch._utils", "_rebuild_parameter") => Value::RebuildParameter,
        ("torch", "BFloat16Storage") => Value::StorageClass(Dtype::BF16),
        ("torch", "HalfStorage") => Value::StorageClass(Dtype::F16),
        ("torch", "FloatStorage") => Value::StorageClass(Dtype::F32),
        ("torch", "LongStorage") => Value::StorageClass(Dtype::I64),
        ("torch", "BoolStorage") => Value::StorageClass(Dtype::BOOL),
        _ => {
            return Err(format!(
                "its pickle names {module}.{name}, but no pickle is run, and only tensors of BF16, F16, F32, I64 and \
                 BOOL are read"
            ));
        }
    })
}
