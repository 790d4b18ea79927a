//! Boolean formulas over simple conditions on one JSON value, in negation normal form.

use std::ops::Not;
use std::rc::Rc;

use serde_json::Number;

pub const UNBOUNDED: usize = usize::MAX;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Null,
    False,
    True,
    Number,
    String,
    Array,
    Object,
}

impl Kind {
    pub const SCALARS: [Self; 5] = [Self::Null, Self::False, Self::True, Self::Number, Self::String];
    pub const CONTAINERS: [Self; 2] = [Self::Array, Self::Object];
}

/// A reference to a subschema by its index. A value must match it, or must not if `is_negated` is set.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Term {
    pub index: usize,
    pub is_negated: bool,
}

impl Term {
    /// Subschema 0 has no rules, so every value matches it.
    pub const ANY: Self = Self { index: 0, is_negated: false };
    pub const NONE: Self = Self { index: 0, is_negated: true };
}

impl Not for Term {
    type Output = Self;

    fn not(self) -> Self {
        Self { is_negated: !self.is_negated, ..self }
    }
}

/// Some of the members of an object or an array.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Scope<'a> {
    Name(&'a str),
    /// The properties whose names match the term.
    Keys(Term),
    /// The items from the first index up to the second, which is left out.
    Items(usize, usize),
}

impl Scope<'_> {
    pub const ALL_KEYS: Self = Self::Keys(Term::ANY);
    pub const ALL_ITEMS: Self = Self::Items(0, UNBOUNDED);
}

/// Holds if at least `min` members in `scope` match `term`. This and its negation state nearly every keyword of arrays
/// and objects. For example, `items` says that not even one item fails its subschema.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Count<'a> {
    pub scope: Scope<'a>,
    pub term: Term,
    pub min: usize,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Atom<'a> {
    Numbers(Rc<[&'a Number]>),
    Minimum {
        limit: &'a Number,
        is_exclusive: bool,
    },
    Integer,
    MultipleOf(&'a Number),
    /// The string is one of these, which are sorted.
    Strings(Rc<[&'a str]>),
    MinLength(usize),
    Pattern(&'a str),
    Count(Count<'a>),
    /// `uniqueItems`, with the subschema that has it.
    Unique(Term),
    /// Always holds. It says that `properties` lists this name, which decides the order and the choice of keys.
    Declares(&'a str),
    /// Always holds. It says that the schema expects properties that it doesn't name.
    Opens,
}

impl Atom<'_> {
    /// Returns the only kind of value that the atom's keyword applies to.
    pub fn kind(&self) -> Kind {
        match self {
            Self::Numbers(_) | Self::Minimum { .. } | Self::Integer | Self::MultipleOf(_) => Kind::Number,
            Self::Strings(_) | Self::MinLength(_) | Self::Pattern(_) => Kind::String,
            Self::Count(Count { scope: Scope::Items(..), .. }) | Self::Unique(_) => Kind::Array,
            Self::Count(_) | Self::Declares(_) | Self::Opens => Kind::Object,
        }
    }
}

/// An atom or its negation.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Literal<'a> {
    pub atom: Atom<'a>,
    pub is_negated: bool,
}

impl<'a> Literal<'a> {
    pub fn count(&self) -> Option<Count<'a>> {
        if let Atom::Count(count) = self.atom { Some(count) } else { None }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Formula<'a> {
    Constant(bool),
    Literal(Literal<'a>),
    All(Rc<[Formula<'a>]>),
    Any(Rc<[Formula<'a>]>),
    /// The same as `Any`, for the branches of `anyOf` and `oneOf`. Each of them keeps its own order of keys.
    Choice(Rc<[Formula<'a>]>),
}

impl<'a> Formula<'a> {
    pub const TRUE: Self = Self::Constant(true);
    pub const FALSE: Self = Self::Constant(false);

    pub fn literal(atom: Atom<'a>, is_negated: bool) -> Self {
        match atom {
            Atom::MinLength(0) | Atom::Count(Count { min: 0, .. }) => Self::Constant(!is_negated),
            Atom::Count(Count { term: Term::NONE, .. }) => Self::Constant(is_negated),
            Atom::Declares(_) | Atom::Opens if is_negated => Self::FALSE,
            _ => Self::Literal(Literal { atom, is_negated }),
        }
    }

    pub fn all(parts: impl IntoIterator<Item = Self>) -> Self {
        Self::join(parts, true, Self::All)
    }

    pub fn any(parts: impl IntoIterator<Item = Self>) -> Self {
        Self::join(parts, false, Self::Any)
    }

    pub fn choice(parts: impl IntoIterator<Item = Self>) -> Self {
        Self::join(parts, false, Self::Choice)
    }

    fn join(parts: impl IntoIterator<Item = Self>, is_conjunction: bool, make: fn(Rc<[Self]>) -> Self) -> Self {
        let mut kept = Vec::new();
        for part in parts {
            match part {
                Self::Constant(value) if value == is_conjunction => {}
                Self::Constant(_) => return part,
                Self::All(inner) if is_conjunction => kept.extend(inner.iter().cloned()),
                _ => kept.push(part),
            }
        }
        if kept.len() > 1 { make(kept.into()) } else { kept.pop().unwrap_or(Self::Constant(is_conjunction)) }
    }

    /// Returns the formulas that must all hold.
    pub fn conjuncts(&self) -> &[Self] {
        match self {
            Self::Constant(true) => &[],
            Self::All(parts) => parts,
            _ => std::slice::from_ref(self),
        }
    }

    /// Yields the literals that must hold in any case.
    pub fn certain(&self) -> impl Iterator<Item = &Literal<'a>> {
        self.conjuncts().iter().filter_map(|part| if let Self::Literal(literal) = part { Some(literal) } else { None })
    }

    /// Returns the literals at every depth.
    pub fn literals(&self) -> Vec<&Literal<'a>> {
        match self {
            Self::Constant(_) => Vec::new(),
            Self::Literal(literal) => vec![literal],
            Self::All(parts) | Self::Any(parts) | Self::Choice(parts) => {
                parts.iter().flat_map(Self::literals).collect()
            }
        }
    }

    /// Returns the number of nodes, but stops counting a little past `limit`. Shared parts can make it exponential.
    pub fn size(&self, limit: usize) -> usize {
        let (Self::All(parts) | Self::Any(parts) | Self::Choice(parts)) = self else { return 1 };
        let mut size = 1;
        for part in parts.iter() {
            if size <= limit {
                size += part.size(limit - size);
            }
        }
        size
    }

    /// Replaces each literal for which `replacement` returns a formula, and simplifies the result.
    pub fn substitute(&self, replacement: &impl Fn(&Literal<'a>) -> Option<Self>) -> Self {
        match self {
            Self::Constant(_) => self.clone(),
            Self::Literal(literal) => replacement(literal).unwrap_or_else(|| self.clone()),
            Self::All(parts) => Self::all(parts.iter().map(|part| part.substitute(replacement))),
            Self::Any(parts) | Self::Choice(parts) => Self::any(parts.iter().map(|part| part.substitute(replacement))),
        }
    }

    pub fn negated(&self) -> Self {
        match self {
            Self::Constant(value) => Self::Constant(!value),
            Self::Literal(literal) => Self::literal(literal.atom.clone(), !literal.is_negated),
            Self::All(parts) => Self::any(parts.iter().map(Self::negated)),
            Self::Any(parts) | Self::Choice(parts) => Self::all(parts.iter().map(Self::negated)),
        }
    }
}
