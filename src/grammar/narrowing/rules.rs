//! The representation of a schema during narrowing: each subschema is a list of simple rules.

use std::ops::{Not, Range};
use std::rc::Rc;

use serde_json::Value;

/// An error is a message that says which part of the schema can't be enforced.
pub type Result<T> = std::result::Result<T, String>;

pub const UNBOUNDED: usize = usize::MAX;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Null,
    Boolean,
    Integer,
    /// A number that is not an integer.
    Fraction,
    String,
    Array,
    Object,
}

impl Kind {
    pub const ALL: [Self; 7] =
        [Self::Null, Self::Boolean, Self::Integer, Self::Fraction, Self::String, Self::Array, Self::Object];

    pub fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(_) => Self::Boolean,
            Value::Number(_) if value.as_f64().is_some_and(|number| number.fract() == 0.0) => Self::Integer,
            Value::Number(_) => Self::Fraction,
            Value::String(_) => Self::String,
            Value::Array(_) => Self::Array,
            Value::Object(_) => Self::Object,
        }
    }
}

/// A reference to a subschema by its index in `Parts`. A value must match it, or must not if `is_negated` is set.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Term {
    pub part: usize,
    pub is_negated: bool,
}

impl Term {
    /// Part 0 has no rules, so every value matches it.
    pub const ANY: Self = Self { part: 0, is_negated: false };
    pub const NONE: Self = Self { part: 0, is_negated: true };
}

impl Not for Term {
    type Output = Self;

    fn not(self) -> Self {
        Self { is_negated: !self.is_negated, ..self }
    }
}

/// `properties`, `patternProperties` and `additionalProperties`, which depend on each other.
pub struct Members<'a> {
    pub named: Vec<(&'a str, Term)>,
    pub patterns: Vec<(&'a str, Term)>,
    pub other: Option<Term>,
}

#[derive(Clone)]
pub enum Rule<'a> {
    Kinds(Vec<Kind>),
    Values(&'a [Value]),
    NotValues(&'a [Value]),
    Bound {
        limit: f64,
        is_upper: bool,
        is_exclusive: bool,
    },
    MultipleOf(f64),
    /// The minimum and maximum number of characters, items or properties.
    Size(Kind, usize, usize),
    Pattern {
        text: &'a str,
        is_negated: bool,
    },
    Format(&'a str),
    /// The array's items in this range must match the term, if they exist.
    Items(Range<usize>, Term),
    /// The minimum and maximum number of items that match the term.
    Contains(Term, usize, usize),
    Unique,
    Members(Rc<Members<'a>>),
    /// The property with this name must match the term, if it is present.
    Member(&'a str, Term),
    Required(&'a str),
    Names(Term),
    Holds(Term),
    AnyOf(Rc<[Term]>),
    OneOf(Rc<[Term]>),
}

impl Rule<'_> {
    /// Returns whether the rule applies to values of this kind. Values of other kinds always satisfy it.
    pub fn concerns(&self, kind: Kind) -> bool {
        match self {
            Self::Bound { .. } | Self::MultipleOf(_) => matches!(kind, Kind::Integer | Kind::Fraction),
            Self::Size(own, ..) => *own == kind,
            Self::Pattern { .. } | Self::Format(_) => kind == Kind::String,
            Self::Items(..) | Self::Contains(..) | Self::Unique => kind == Kind::Array,
            Self::Members(_) | Self::Member(..) | Self::Required(_) | Self::Names(_) => kind == Kind::Object,
            _ => true,
        }
    }
}

/// The rules of each subschema.
pub type Parts<'a> = Vec<Vec<Rule<'a>>>;

/// A set of values of one JSON type, described by rules that contain no choices.
#[derive(Clone)]
pub struct Case<'a> {
    pub kind: Kind,
    pub rules: Vec<Rule<'a>>,
}

impl<'a> Case<'a> {
    pub fn size(&self) -> (usize, usize) {
        self.rules.iter().fold((0, UNBOUNDED), |(least, most), rule| match rule {
            Rule::Size(_, low, high) => (least.max(*low), most.min(*high)),
            _ => (least, most),
        })
    }

    pub fn item(&self, index: usize) -> Vec<Term> {
        let of_rule = |rule: &Rule| match rule {
            Rule::Items(range, term) if range.contains(&index) => Some(*term),
            _ => None,
        };
        self.rules.iter().filter_map(of_rule).collect()
    }

    pub fn members(&self) -> impl Iterator<Item = &Members<'a>> {
        self.rules.iter().filter_map(|rule| if let Rule::Members(members) = rule { Some(&**members) } else { None })
    }

    pub fn required(&self) -> impl Iterator<Item = &'a str> {
        self.rules.iter().filter_map(|rule| if let Rule::Required(name) = rule { Some(*name) } else { None })
    }

    pub fn name_terms(&self) -> Vec<Term> {
        self.rules.iter().filter_map(|rule| if let Rule::Names(term) = rule { Some(*term) } else { None }).collect()
    }

    /// Yields the names of the declared and the required properties, possibly with duplicates.
    pub fn names(&self) -> impl Iterator<Item = &'a str> {
        self.members().flat_map(|members| members.named.iter().map(|&(name, _)| name)).chain(self.required())
    }
}
