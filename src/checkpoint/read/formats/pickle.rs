//! Python's pickle, read as data. A call is only written down, so nothing is ever executed.

use super::limits::{CatalogBudget, MOST_AXES, MOST_NAME_BYTES};
use super::section::{Section, read_failure};
use crate::error::{Error, Result, ensure, error};
use crate::tensor::Extents;
use std::collections::HashMap;
use std::io::{self, Read};

/// A checkpoint takes about 30 for each tensor.
const MOST_STEPS: usize = 20_000_000;
/// A longer text is no name. Protocol 2 writes the bytes of NumPy's arrays as texts.
const MOST_TEXT_BYTES: u64 = MOST_NAME_BYTES as u64;
/// A class with a longer name is none of those that are looked for.
const MOST_GLOBAL_BYTES: usize = 256;
/// What an opcode adds at most, texts aside: a value, and its place on the stack or in a container.
const STEP_BYTES: usize = size_of::<Object>() + 2 * size_of::<Id>();

/// The position of a value in its pickle.
pub(super) type Id = usize;

pub(super) enum Object {
    Integer(i64),
    Text(Box<str>),
    /// Bytes, or a text that is too long for a name. Only their [`Span`] is kept.
    Bytes,
    /// A tuple, a list or a set.
    Sequence(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    /// A class or a function, as `module.name`.
    Global(Box<str>),
    Call(Box<Call>),
    /// What the pickler wrote in the place of an object that it keeps elsewhere.
    Persistent(Id),
    /// Whatever says nothing about tensors.
    Other,
}

/// An object, as the recipe for it.
pub(super) struct Call {
    pub(super) callee: Id,
    pub(super) arguments: Id,
    pub(super) state: Option<Id>,
    /// Keys and values in turn, if it is a kind of dict.
    pub(super) items: Vec<Id>,
}

/// Where a text or bytes lie in the input.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub(super) start: u64,
    pub(super) length: u64,
    pub(super) is_utf8: bool,
}

/// What a pickle is read from.
pub(super) trait Input {
    fn position(&self) -> u64;

    fn fill(&mut self, to: &mut [u8]) -> Result<()>;

    fn pass(&mut self, count: u64) -> Result<()>;
}

impl Input for Section<'_, '_> {
    fn position(&self) -> u64 {
        self.position
    }

    fn fill(&mut self, to: &mut [u8]) -> Result<()> {
        Section::fill(self, to)
    }

    fn pass(&mut self, count: u64) -> Result<()> {
        Section::pass(self, count)
    }
}

/// A member of an archive, which can only be read in order.
pub(super) struct InOrder<'a> {
    stream: &'a mut dyn Read,
    position: u64,
}

impl<'a> InOrder<'a> {
    pub(super) fn new(stream: &'a mut dyn Read) -> Self {
        Self { stream, position: 0 }
    }
}

impl Input for InOrder<'_> {
    fn position(&self) -> u64 {
        self.position
    }

    fn fill(&mut self, to: &mut [u8]) -> Result<()> {
        self.position += to.len() as u64;
        self.stream.read_exact(to).map_err(read_failure)
    }

    fn pass(&mut self, count: u64) -> Result<()> {
        let passed =
            io::copy(&mut self.stream.take(count), &mut io::sink()).map_err(read_failure)?;
        self.position += passed;
        if passed == count { Ok(()) } else { Err(malformed()) }
    }
}

pub(super) struct Pickle {
    values: Vec<Object>,
    /// These are in the order of their values.
    spans: Vec<(Id, Span)>,
    pub(super) root: Id,
    /// How many opcodes it has.
    pub(super) steps: usize,
}

impl Pickle {
    pub(super) fn read(input: &mut dyn Input, allowance: &mut CatalogBudget) -> Result<Self> {
        let mut machine = Unpickler {
            input,
            allowance,
            values: vec![Object::Other],
            spans: Vec::new(),
            stack: Vec::new(),
            marks: Vec::new(),
            memo: HashMap::new(),
        };
        for steps in 1..=MOST_STEPS {
            machine.allowance.spend(STEP_BYTES)?;
            match machine.bytes()? {
                [b'.'] => {
                    let (root, Unpickler { values, spans, .. }) = (machine.pop()?, machine);
                    return Ok(Self { root, values, spans, steps });
                }
                [opcode] => machine.step(opcode)?,
            }
        }
        Err(error!(
            Unsupported,
            "its pickle has too many opcodes: the limit is {MOST_STEPS}; save the weights apart"
        ))
    }

    pub(super) fn get(&self, id: Id) -> &Object {
        &self.values[id]
    }

    pub(super) fn text(&self, id: Id) -> Option<&str> {
        if let Object::Text(text) = self.get(id) { Some(text) } else { None }
    }

    pub(super) fn span(&self, id: Id) -> Option<Span> {
        Some(self.spans[self.spans.binary_search_by_key(&id, |span| span.0).ok()?].1)
    }

    /// The name of what a call calls, and its arguments.
    pub(super) fn called(&self, id: Id) -> Option<(&str, &[Id])> {
        let Object::Call(call) = self.get(id) else { return None };
        Some((self.global(call.callee)?, self.sequence(call.arguments)))
    }

    /// The descriptions of all objects that the pickler keeps elsewhere.
    pub(super) fn persistent(&self) -> impl Iterator<Item = &[Id]> {
        self.values.iter().filter_map(|value| match value {
            Object::Persistent(id) => Some(self.sequence(*id)),
            _ => None,
        })
    }

    /// The items of a shape, or of its strides.
    pub(super) fn axes(&self, id: Id) -> Option<Extents> {
        let axes = Some(self.sequence(id)).filter(|axes| axes.len() <= MOST_AXES)?;
        axes.iter().map(|&axis| self.count(axis)).collect()
    }

    pub(super) fn global(&self, id: Id) -> Option<&str> {
        if let Object::Global(name) = self.get(id) { Some(name) } else { None }
    }

    pub(super) fn count(&self, id: Id) -> Option<usize> {
        if let Object::Integer(number) = self.get(id) { (*number).try_into().ok() } else { None }
    }

    /// The items of a sequence. Any other value has none.
    pub(super) fn sequence(&self, id: Id) -> &[Id] {
        if let Object::Sequence(items) = self.get(id) { items } else { &[] }
    }

    /// The keys and values of any kind of dict. Any other value has none.
    pub(super) fn items(&self, id: Id) -> &[[Id; 2]] {
        match self.get(id) {
            Object::Dict(items) => items.as_chunks().0,
            Object::Call(call) => call.items.as_chunks().0,
            _ => &[],
        }
    }

    pub(super) fn item(&self, dict: Id, key: &str) -> Option<Id> {
        self.items(dict).iter().find(|item| self.text(item[0]) == Some(key)).map(|item| item[1])
    }
}

struct Unpickler<'a> {
    input: &'a mut dyn Input,
    allowance: &'a mut CatalogBudget,
    values: Vec<Object>,
    spans: Vec<(Id, Span)>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

/// All values that are [`Object::Other`] are this one.
const OTHER: Id = 0;

impl Unpickler<'_> {
    /// The opcodes have the names that `pickletools` gives them.
    fn step(&mut self, opcode: u8) -> Result<()> {
        let value = match opcode {
            // PROTO, FRAME
            0x80 => return self.number(1).map(drop),
            0x95 => return self.number(8).map(drop),
            // MARK, POP, POP_MARK, DUP
            b'(' => {
                self.marks.push(self.stack.len());
                return Ok(());
            }
            b'0' => return self.pop().map(drop),
            b'1' => return self.pop_marked().map(drop),
            b'2' => return self.top().map(|top| self.stack.push(top)),
            // BINPUT, LONG_BINPUT, MEMOIZE, BINGET, LONG_BINGET
            b'q' => return self.number(1).and_then(|key| self.remember(key)),
            b'r' => return self.number(4).and_then(|key| self.remember(key)),
            0x94 => return self.remember(self.memo.len() as u64),
            b'h' => return self.number(1).and_then(|key| self.recall(key)),
            b'j' => return self.number(4).and_then(|key| self.recall(key)),
            // APPEND, SETITEM; APPENDS, ADDITEMS, SETITEMS; BUILD
            b'a' => return self.pop_last(1).and_then(|items| self.extend(items, false)),
            b's' => return self.pop_last(2).and_then(|items| self.extend(items, true)),
            b'e' | 0x90 | b'u' => {
                return self.pop_marked().and_then(|items| self.extend(items, opcode == b'u'));
            }
            b'b' => return self.build(),

            // NONE, BINFLOAT
            b'N' => Object::Other,
            b'G' => self.skip(8)?,
            // NEWTRUE, NEWFALSE, BININT1, BININT2, BININT, LONG1, LONG4
            0x88 | 0x89 => Object::Integer((opcode == 0x88).into()),
            b'K' => Object::Integer(self.number(1)? as i64),
            b'M' => Object::Integer(self.number(2)? as i64),
            b'J' => self.integer(4)?,
            0x8a => self.number(1).and_then(|length| self.integer(length))?,
            0x8b => self.number(4).and_then(|length| self.integer(length))?,
            // SHORT_BINUNICODE, SHORT_BINSTRING; BINUNICODE, BINSTRING; BINUNICODE8
            0x8c | b'U' => self.text(1, opcode != b'U')?,
            b'X' | b'T' => self.text(4, opcode != b'T')?,
            0x8d => self.text(8, true)?,
            // SHORT_BINBYTES, BINBYTES; BINBYTES8, BYTEARRAY8
            b'C' => self.data(1)?,
            b'B' => self.data(4)?,
            0x8e | 0x96 => self.data(8)?,
            // NEXT_BUFFER
            0x97 => {
                return Err(error!(
                    Unsupported,
                    "its arrays' data is not in its pickle; dump it with no `buffer_callback`"
                ));
            }
            // EMPTY_TUPLE, EMPTY_LIST, EMPTY_SET; TUPLE1 to TUPLE3; TUPLE, LIST, FROZENSET
            b')' | b']' | 0x8f => Object::Sequence(Vec::new()),
            0x85..=0x87 => Object::Sequence(self.pop_last(usize::from(opcode - 0x84))?),
            b't' | b'l' | 0x91 => Object::Sequence(self.pop_marked()?),
            // EMPTY_DICT, DICT
            b'}' => Object::Dict(Vec::new()),
            b'd' => Object::Dict(self.pop_marked()?),
            // GLOBAL, STACK_GLOBAL, BINPERSID
            b'c' => global(&self.line()?, &self.line()?),
            0x93 => self.pop_global()?,
            b'Q' => Object::Persistent(self.pop()?),
            // REDUCE, NEWOBJ; NEWOBJ_EX, whose third operand is the keywords; OBJ
            b'R' | 0x81 => self.pop_last(2).map(|parts| call(parts[0], parts[1]))?,
            0x92 => self.pop_last(3).map(|parts| call(parts[0], parts[1]))?,
            b'o' => self.pop_marked().map(|_| Object::Other)?,
            _ => {
                return Err(error!(
                    Corrupt,
                    "its pickle has the opcode {opcode:#04x}, which protocols 2 to 5 do not write"
                ));
            }
        };
        if let Object::Text(text) | Object::Global(text) = &value {
            self.allowance.spend(text.len())?;
        }
        match value {
            Object::Other => self.stack.push(OTHER),
            value => {
                self.stack.push(self.values.len());
                self.values.push(value);
            }
        }
        Ok(())
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.input.fill(&mut bytes).map(|()| bytes)
    }

    /// Reads an unsigned number of at most 8 bytes.
    fn number(&mut self, length: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.input.fill(&mut bytes[..length])?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn integer(&mut self, length: u64) -> Result<Object> {
        match length {
            0 => Ok(Object::Integer(0)),
            1..=8 => {
                let unused = 64 - 8 * length;
                Ok(Object::Integer(
                    (self.number(length as usize)? << unused).cast_signed() >> unused,
                ))
            }
            _ => self.skip(length),
        }
    }

    fn skip(&mut self, length: u64) -> Result<Object> {
        self.input.pass(length).map(|()| Object::Other)
    }

    /// Reads a length, and notes that the next value lies in as many bytes after it.
    fn begin_span(&mut self, length_bytes: usize, is_utf8: bool) -> Result<u64> {
        self.allowance.spend(size_of::<(Id, Span)>())?;
        let (length, start) = (self.number(length_bytes)?, self.input.position());
        self.spans.push((self.values.len(), Span { start, length, is_utf8 }));
        Ok(length)
    }

    fn data(&mut self, length_bytes: usize) -> Result<Object> {
        let length = self.begin_span(length_bytes, false)?;
        self.input.pass(length).map(|()| Object::Bytes)
    }

    /// A string of Python 2's is not UTF-8, and may be a name or an array's data.
    fn text(&mut self, length_bytes: usize, is_utf8: bool) -> Result<Object> {
        let length = self.begin_span(length_bytes, is_utf8)?;
        if length > MOST_TEXT_BYTES {
            return self.input.pass(length).map(|()| Object::Bytes);
        }
        let mut bytes = vec![0; length as usize];
        self.input.fill(&mut bytes)?;
        Ok(Object::Text(String::from_utf8_lossy(&bytes).into()))
    }

    fn line(&mut self) -> Result<String> {
        let mut line = Vec::new();
        for _ in 0..MOST_TEXT_BYTES {
            match self.bytes()? {
                [b'\n'] => return Ok(String::from_utf8_lossy(&line).into()),
                [byte] => line.push(byte),
            }
        }
        Err(malformed())
    }

    fn top(&self) -> Result<Id> {
        self.stack.last().copied().ok_or_else(malformed)
    }

    fn pop(&mut self) -> Result<Id> {
        self.stack.pop().ok_or_else(malformed)
    }

    fn pop_last(&mut self, count: usize) -> Result<Vec<Id>> {
        let start = self.stack.len().checked_sub(count).ok_or_else(malformed)?;
        Ok(self.stack.split_off(start))
    }

    fn pop_marked(&mut self) -> Result<Vec<Id>> {
        let start = self.marks.pop().filter(|&start| start <= self.stack.len());
        Ok(self.stack.split_off(start.ok_or_else(malformed)?))
    }

    fn pop_global(&mut self) -> Result<Object> {
        let (name, module) = (self.pop()?, self.pop()?);
        match (&self.values[module], &self.values[name]) {
            (Object::Text(module), Object::Text(name)) => Ok(global(module, name)),
            _ => Ok(Object::Other),
        }
    }

    fn remember(&mut self, key: u64) -> Result<()> {
        self.memo.insert(key, self.top()?);
        Ok(())
    }

    fn recall(&mut self, key: u64) -> Result<()> {
        self.stack.push(*self.memo.get(&key).ok_or_else(malformed)?);
        Ok(())
    }

    fn extend(&mut self, items: Vec<Id>, are_pairs: bool) -> Result<()> {
        ensure!(
            !are_pairs || items.len().is_multiple_of(2),
            Corrupt,
            "its pickle has a key with no value"
        );
        let top = self.top()?;
        match (&mut self.values[top], are_pairs) {
            (Object::Sequence(all), false) | (Object::Dict(all), true) => all.extend(items),
            (Object::Call(call), true) => call.items.extend(items),
            _ => {}
        }
        Ok(())
    }

    fn build(&mut self) -> Result<()> {
        let (state, object) = (self.pop()?, self.top()?);
        if let Object::Call(call) = &mut self.values[object] {
            call.state = Some(state);
        }
        Ok(())
    }
}

fn global(module: &str, name: &str) -> Object {
    match module.len() + name.len() <= MOST_GLOBAL_BYTES {
        true => Object::Global(format!("{module}.{name}").into()),
        false => Object::Other,
    }
}

fn call(callee: Id, arguments: Id) -> Object {
    Object::Call(Box::new(Call { callee, arguments, state: None, items: Vec::new() }))
}

fn malformed() -> Error {
    error!(Corrupt, "its pickle is malformed")
}
