//! The types of request fields. A field's limits are part of its type, so the parser and the schema always agree.

use std::marker::PhantomData;
use std::sync::Arc;

use schemars::{JsonSchema, Schema, json_schema};
use serde_json::{Map, Value};

use super::declare::inline_schema;
use super::field::{Declared, Field, FromField, Result};
use crate::api::error::ApiError;
use crate::engine::Adapter;

/// A list with this limit is bounded only by the size of a body.
pub const UNLIMITED: usize = usize::MAX;

impl<'a, T: FromField<'a>> FromField<'a> for Option<T> {
    fn read(field: Field<'a>) -> Result<Self> {
        T::read(field).map(Some)
    }

    fn absent() -> Option<Self> {
        Some(None)
    }
}

impl FromField<'_> for bool {
    fn read(field: Field) -> Result<Self> {
        field.value.as_bool().ok_or_else(|| field.must_be("true or false"))
    }
}

impl<'a> FromField<'a> for &'a str {
    fn read(field: Field<'a>) -> Result<Self> {
        field.value.as_str().ok_or_else(|| field.must_be("a string"))
    }
}

impl<'a> FromField<'a> for &'a Map<String, Value> {
    fn read(field: Field<'a>) -> Result<Self> {
        field.object()
    }
}

/// A request field of the type `Field` accepts any value.
impl<'a> FromField<'a> for Field<'a> {
    fn read(field: Self) -> Result<Self> {
        Ok(field)
    }
}

inline_schema!(impl [] Field<'_>, |_| json_schema!({}));

/// A field that is parsed only on demand. Use it for a field that another field overrides or limits, that is costly to
/// parse, or whose path a later error needs.
pub struct Lazy<'a, T> {
    pub field: Field<'a>,
    target: PhantomData<T>,
}

impl<'a, T: FromField<'a>> Lazy<'a, T> {
    pub fn get(&self) -> Result<T> {
        self.field.clone().read()
    }

    /// Reads an optional field, if it is there.
    pub fn get_optional(lazy: &Option<Self>) -> Result<Option<T>> {
        lazy.as_ref().map(Self::get).transpose()
    }
}

impl<'a, T: FromField<'a>> FromField<'a> for Lazy<'a, T> {
    fn read(field: Field<'a>) -> Result<Self> {
        Ok(Self { field, target: PhantomData })
    }
}

impl<T: Declared> Declared for Lazy<'_, T> {
    fn declares(name: &str) -> bool {
        T::declares(name)
    }
}

/// A lazy field has exactly the schema of `T`, so that it can also be included in another object.
impl<T: JsonSchema> JsonSchema for Lazy<'_, T> {
    fn inline_schema() -> bool {
        T::inline_schema()
    }

    fn schema_name() -> std::borrow::Cow<'static, str> {
        T::schema_name()
    }

    fn schema_id() -> std::borrow::Cow<'static, str> {
        T::schema_id()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> Schema {
        T::json_schema(generator)
    }
}

pub struct Integer<const MIN: i128, const MAX: i128>(pub i128);

impl<const MIN: i128, const MAX: i128> FromField<'_> for Integer<MIN, MAX> {
    fn read(field: Field) -> Result<Self> {
        field.integer(MIN..=MAX).map(Self)
    }
}

inline_schema!(impl [const MIN: i128, const MAX: i128] Integer<MIN, MAX>, |_| {
    json_schema!({"type": "integer", "minimum": MIN, "maximum": MAX})
});

pub struct Count<const MIN: usize, const MAX: usize>(pub usize);

impl<const MIN: usize, const MAX: usize> FromField<'_> for Count<MIN, MAX> {
    fn read(field: Field) -> Result<Self> {
        field.count(MIN..=MAX).map(Self)
    }
}

inline_schema!(impl [const MIN: usize, const MAX: usize] Count<MIN, MAX>, |_| {
    json_schema!({"type": "integer", "minimum": MIN, "maximum": MAX})
});

impl<const MIN: usize, const MAX: usize> Lazy<'_, Count<MIN, MAX>> {
    /// Reads the count under a limit that other fields have lowered.
    pub fn at_most(&self, limit: usize) -> Result<usize> {
        self.field.count(MIN..=limit.min(MAX))
    }
}

pub struct Number<const MIN: i32, const MAX: i32>(pub f32);

impl<const MIN: i32, const MAX: i32> FromField<'_> for Number<MIN, MAX> {
    fn read(field: Field) -> Result<Self> {
        let number = field.value.as_f64().filter(|number| (MIN.into()..=MAX.into()).contains(number));
        number.map(|number| Self(number as f32)).ok_or_else(|| field.must_be(format!("a number from {MIN} to {MAX}")))
    }
}

inline_schema!(impl [const MIN: i32, const MAX: i32] Number<MIN, MAX>, |_| {
    json_schema!({"type": "number", "minimum": MIN, "maximum": MAX})
});

/// A number above zero.
pub struct Positive<const MAX: u32>(pub f64);

impl<const MAX: u32> FromField<'_> for Positive<MAX> {
    fn read(field: Field) -> Result<Self> {
        let number = field.value.as_f64().filter(|&number| number > 0.0 && number <= MAX.into());
        number.map(Self).ok_or_else(|| field.must_be(format!("a number above 0 and at most {MAX}")))
    }
}

inline_schema!(impl [const MAX: u32] Positive<MAX>, |_| {
    json_schema!({"type": "number", "exclusiveMinimum": 0, "maximum": MAX})
});

pub struct Text<'a, const MAX_BYTES: usize>(pub &'a str);

impl<'a, const MAX_BYTES: usize> FromField<'a> for Text<'a, MAX_BYTES> {
    fn read(field: Field<'a>) -> Result<Self> {
        let text: &str = field.clone().read()?;
        if text.len() <= MAX_BYTES {
            Ok(Self(text))
        } else {
            Err(field.must_be(format!("at most {MAX_BYTES} bytes long")))
        }
    }
}

inline_schema!(impl [const MAX_BYTES: usize] Text<'_, MAX_BYTES>, |_| {
    json_schema!({"type": "string", "maxLength": MAX_BYTES})
});

fn list_schema(items: Schema, min: usize, max: usize) -> Schema {
    let mut schema = json_schema!({"type": "array", "items": items, "minItems": min});
    if max != UNLIMITED {
        schema.insert("maxItems".to_owned(), max.into());
    }
    schema
}

pub struct List<T, const MIN: usize, const MAX: usize>(pub Vec<T>);

impl<'a, T: FromField<'a>, const MIN: usize, const MAX: usize> FromField<'a> for List<T, MIN, MAX> {
    fn read(field: Field<'a>) -> Result<Self> {
        let items = field.items(MIN..=MAX)?;
        // An item may keep its `Field`, which owns a copy of the path.
        let item_bytes = 2 * size_of::<T>() + 2 * (field.path().len() + 32);
        field.parsing.hold(items.size_hint().0 * item_bytes)?;
        items.map(T::read).collect::<Result<_>>().map(Self)
    }
}

inline_schema!(impl [T: JsonSchema, const MIN: usize, const MAX: usize] List<T, MIN, MAX>, |generator| {
    list_schema(generator.subschema_for::<T>(), MIN, MAX)
});

/// An object whose keys the client chose, with its members in their order.
pub struct Entries<'a, T, const MIN: usize, const MAX: usize>(pub Vec<(&'a str, T)>);

impl<'a, T: FromField<'a>, const MIN: usize, const MAX: usize> FromField<'a> for Entries<'a, T, MIN, MAX> {
    fn read(field: Field<'a>) -> Result<Self> {
        /// A member takes this much besides its value, for its `Field` and a path with an escaped key.
        const MEMBER_BYTES: usize = 640;
        let members = field.entries(MIN..=MAX)?;
        field.parsing.hold(members.len() * (MEMBER_BYTES + size_of::<T>() + field.path().len()))?;
        let mut entries = Vec::with_capacity(members.len());
        for (key, member) in members {
            let value = match T::absent() {
                Some(absent) if member.value.is_null() => absent,
                _ => T::read(member)?,
            };
            entries.push((key, value));
        }
        Ok(Self(entries))
    }
}

inline_schema!(impl [T: JsonSchema, const MIN: usize, const MAX: usize] Entries<'_, T, MIN, MAX>, |generator| {
    let values = generator.subschema_for::<T>();
    json_schema!({"type": "object", "additionalProperties": values, "minProperties": MIN, "maxProperties": MAX})
});

/// A list of ids of the model's vocabulary.
pub struct TokenIds<const MIN: usize, const MAX: usize>(pub Vec<u32>);

impl<const MIN: usize, const MAX: usize> FromField<'_> for TokenIds<MIN, MAX> {
    fn read(field: Field) -> Result<Self> {
        let highest = field.service.tokens().vocabulary() - 1;
        let read = |id: Field| {
            let explain = |error: ApiError| {
                if id.value.is_u64() { error.with_advice("That id is out of vocabulary.") } else { error }
            };
            Ok(id.count(0..=highest).map_err(explain)? as u32)
        };
        field.items(MIN..=MAX)?.map(read).collect::<Result<_>>().map(Self)
    }
}

inline_schema!(impl [const MIN: usize, const MAX: usize] TokenIds<MIN, MAX>, |generator| {
    list_schema(generator.subschema_for::<u32>(), MIN, MAX)
});

/// The `model` field. It holds the adapter that the field names, or `None` for the base model.
pub struct ServedModel(pub Option<Arc<Adapter>>);

impl FromField<'_> for ServedModel {
    fn read(field: Field) -> Result<Self> {
        field.service.find_model(field.read()?).map(|listed| Self(listed.map(|listed| listed.adapter)))
    }
}

inline_schema!(impl [] ServedModel, |_| json_schema!({"type": "string", "description": "The model's name or an adapter's. Any other is a 404."}));
