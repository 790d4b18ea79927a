//! Python's collections that aren't lists: ranges, generators and the views of a dict.
//!
//! They are plain objects to minijinja. It can loop over those, but doesn't add them, write them as JSON or find them
//! equal to a list, and neither does Python.

use std::cmp::Ordering;
use std::fmt;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::vec::IntoIter;

use minijinja::value::{DynObject, Enumerator, Object, ObjectRepr, ValueIter, ValueKind};
use minijinja::{Error, State, Value};

use super::arguments::invalid;

/// Returns whether `value` is a list or a tuple. minijinja's lazy iterables all stand for lists.
pub fn is_list(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable)
}

/// As in Jinja2, `None` is not a sequence, and an undefined value is an empty one.
pub fn is_sequence(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Map)
        || is_list(value)
        || value.downcast_object_ref::<Range>().is_some()
}

pub fn is_iterable(value: &Value) -> bool {
    is_sequence(value) || is_generator(value) || value.downcast_object_ref::<View>().is_some()
}

pub fn is_generator(value: &Value) -> bool {
    value.downcast_object_ref::<Generator>().is_some()
}

pub fn items(value: &Value) -> Result<ValueIter, Error> {
    if value.is_none() { Err(invalid("none is not iterable")) } else { value.try_iter() }
}

pub fn to_list(state: &State, value: &Value) -> Result<Vec<Value>, Error> {
    // A lazy list has cost no fuel yet, and may be too long to hold.
    if value.kind() == ValueKind::Iterable {
        state.consume_fuel(value.len().unwrap_or(0) as u64)?;
    }
    Ok(items(value)?.collect())
}

#[derive(Clone, Copy, Debug)]
pub struct Range {
    start: i64,
    stop: i64,
    step: i64,
}

impl Range {
    pub fn new(start: i64, stop: i64, step: i64) -> Result<Self, Error> {
        if step == 0 { Err(invalid("a step can't be zero")) } else { Ok(Self { start, stop, step }) }
    }

    /// Returns the indices that a slice selects from `length` items.
    pub fn of_slice(start: Option<i64>, stop: Option<i64>, step: i64, length: usize) -> Result<Self, Error> {
        let length = length as i64;
        // A backward slice stops at -1, which lies before the first item.
        let lowest = if step < 0 { -1 } else { 0 };
        let highest = lowest + length;
        let place = |index: i64| i64::clamp(if index < 0 { index + length } else { index }, lowest, highest);
        if step < 0 {
            Self::new(start.map_or(highest, place), stop.map_or(lowest, place), step)
        } else {
            Self::new(start.map_or(lowest, place), stop.map_or(highest, place), step)
        }
    }

    pub fn length(self) -> usize {
        let is_empty = if self.step > 0 { self.start >= self.stop } else { self.start <= self.stop };
        if is_empty { 0 } else { self.start.abs_diff(self.stop).div_ceil(self.step.unsigned_abs()) as usize }
    }

    pub fn numbers(self) -> impl Iterator<Item = i64> {
        (0..self.length() as i64).filter_map(move |index| self.at(index))
    }

    /// Returns the part of this range that lies at `indices`.
    pub fn select(self, indices: Self) -> Result<Self, Error> {
        let too_large = || invalid("the range is too large");
        let start = self.at(indices.start).ok_or_else(too_large)?;
        let stop = self.at(indices.stop).ok_or_else(too_large)?;
        let step = self.step.checked_mul(indices.step).ok_or_else(too_large)?;
        Self::new(start, stop, step)
    }

    /// Returns the number that lies `index` steps from the start, unless it overflows.
    fn at(self, index: i64) -> Option<i64> {
        i64::try_from(i128::from(self.start) + i128::from(index) * i128::from(self.step)).ok()
    }
}

impl Object for Range {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        match key.as_str() {
            Some("start") => return Some(Value::from(self.start)),
            Some("stop") => return Some(Value::from(self.stop)),
            Some("step") => return Some(Value::from(self.step)),
            _ => {}
        }
        let length = self.length() as i64;
        let index = key.as_i64()?;
        let index = if index < 0 { index + length } else { index };
        if (0..length).contains(&index) { self.at(index).map(Value::from) } else { None }
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.length())
    }

    fn render(self: &Arc<Self>, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.step {
            1 => write!(formatter, "range({}, {})", self.start, self.stop),
            step => write!(formatter, "range({}, {}, {step})", self.start, self.stop),
        }
    }
}

/// The result of a dict's `keys`, `values` or `items`.
#[derive(Debug)]
pub struct View {
    pub method: String,
    pub values: Vec<Value>,
}

impl View {
    fn is_set(&self) -> bool {
        self.method != "values"
    }

    fn sorted(&self) -> Vec<Value> {
        let mut values = self.values.clone();
        values.sort();
        values
    }
}

fn compare_addresses<T>(left: &T, right: &T) -> Ordering {
    ptr::from_ref(left).addr().cmp(&ptr::from_ref(right).addr())
}

impl Object for View {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.values.clone())
    }

    fn enumerator_len(self: &Arc<Self>) -> Option<usize> {
        Some(self.values.len())
    }

    /// Keys and items compare as sets. A view of values is equal only to itself.
    fn custom_cmp(self: &Arc<Self>, other: &DynObject) -> Option<Ordering> {
        let other = other.downcast_ref::<Self>()?;
        let is_equal = self.is_set() && other.is_set() && self.sorted() == other.sorted();
        Some(if is_equal { Ordering::Equal } else { compare_addresses::<Self>(self, other) })
    }

    fn render(self: &Arc<Self>, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "dict_{}({:?})", self.method, self.values)
    }
}

/// The result of a filter such as `map`. It is always true, has no length, and yields each item only once. The items
/// are computed in advance, because a filter can't run while minijinja iterates.
#[derive(Debug)]
pub struct Generator {
    remaining: Mutex<IntoIter<Value>>,
}

impl Generator {
    pub fn over(values: Vec<Value>) -> Value {
        Value::from_object(Self { remaining: Mutex::new(values.into_iter()) })
    }

    fn remaining(&self) -> MutexGuard<'_, IntoIter<Value>> {
        self.remaining.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Object for Generator {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Iter(Box::new(Consumer(Arc::clone(self))))
    }

    fn enumerator_len(self: &Arc<Self>) -> Option<usize> {
        None
    }

    /// A generator is equal only to itself.
    fn custom_cmp(self: &Arc<Self>, other: &DynObject) -> Option<Ordering> {
        Some(compare_addresses::<Self>(self, other.downcast_ref::<Self>()?))
    }

    fn render(self: &Arc<Self>, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("<generator object>")
    }
}

/// Takes the items out of a generator. Its exact size gives a loop its `loop.last` and `loop.length`.
struct Consumer(Arc<Generator>);

impl Iterator for Consumer {
    type Item = Value;

    fn next(&mut self) -> Option<Value> {
        self.0.remaining().next()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.remaining().size_hint()
    }
}
