//! The macros with which request types are declared.

/// Declares a JSON object. Each field's type says what it accepts, and its doc comment goes into the OpenAPI document.
///
/// Three optional sections may follow the struct:
/// - `includes { name: Type }` reads further declared types from the same object.
/// - `checks { name: Type }` declares fields that are validated before any other. Their values may go unused.
/// - `refuses ["name"] with "advice"` lists unsupported fields of other servers, which would change the reply.
macro_rules! request_type {
    (
        $(#[$meta:meta])*
        $visibility:vis struct $name:ident $(<$lifetime:lifetime>)? {
            $($(#[$field_meta:meta])* $field_visibility:vis $field:ident: $field_type:ty,)*
        }
        $(includes { $($part_visibility:vis $part:ident: $part_type:ty),+ })?
        $(checks { $($check:ident: $check_type:ty),+ })?
        $(refuses [$($refused:literal),+ $(,)?] $(with $advice:literal)?)*
    ) => {
        #[derive(schemars::JsonSchema)]
        $(#[$meta])*
        $visibility struct $name $(<$lifetime>)? {
            $($(#[allow(dead_code)] $check: $check_type,)+)?
            $($(#[$field_meta])* $field_visibility $field: $field_type,)*
            $($(#[serde(flatten)] $part_visibility $part: $part_type,)+)?
        }

        impl $(<$lifetime>)? $crate::api::reading::Declared for $name $(<$lifetime>)? {
            fn declares(name: &str) -> bool {
                let own: &[&str] = &[$($(stringify!($check),)+)? $(stringify!($field),)* $($($refused,)+)*];
                own.iter().any(|field| field.trim_start_matches("r#") == name)
                    $($(|| <$part_type as $crate::api::reading::Declared>::declares(name))+)?
            }
        }

        impl<'a> $crate::api::reading::FromField<'a> for $name $(<$lifetime>)? {
            fn read(field: $crate::api::reading::Field<'a>) -> $crate::api::reading::Result<Self> {
                field.object()?;
                $($(let $check = field.member(stringify!($check))?;)+)?
                $(field.refuse_members([$($refused),+]) $(.map_err(|error| error.with_advice($advice)))? ?;)*
                Ok(Self {
                    $($($check,)+)?
                    $($field: field.member(stringify!($field))?,)*
                    $($($part: field.clone().read()?,)+)?
                })
            }
        }
    };
}

/// Declares an enum that is read from one of a few strings. Any other string is reported as invalid, or as an
/// unsupported feature if the declaration ends with `else unsupported`.
macro_rules! keywords {
    (
        $(#[$meta:meta])*
        $visibility:vis enum $name:ident { $($variant:ident = $text:literal),+ $(,)? }
        $(else $refusal:ident)?
    ) => {
        #[derive(Clone, Copy, PartialEq, schemars::JsonSchema)]
        $(#[$meta])*
        $visibility enum $name {
            $(#[serde(rename = $text)] $variant,)+
        }

        impl<'a> $crate::api::reading::FromField<'a> for $name {
            fn read(field: $crate::api::reading::Field<'a>) -> $crate::api::reading::Result<Self> {
                field.keyword(&[$(($text, Self::$variant)),+]) $(.map_err(|_| field.$refusal()))?
            }
        }
    };
}

/// Implements `JsonSchema` for a type with a handwritten `FromField`. The schema is inlined wherever the type is used.
macro_rules! inline_schema {
    (impl [$($generics:tt)*] $type:ty, |$generator:pat_param| $schema:expr) => {
        impl<$($generics)*> schemars::JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> std::borrow::Cow<'static, str> {
                std::any::type_name::<Self>().into()
            }

            fn json_schema($generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
                $schema
            }
        }
    };
}

pub(in crate::api) use {inline_schema, keywords, request_type};
