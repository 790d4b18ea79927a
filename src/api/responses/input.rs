//! The items of a request's `input`.

use schemars::JsonSchema;
use serde_json::Value;

use super::tools::ToolList;
use crate::api::error::ApiError;
use crate::api::images::InputImagePart;
use crate::api::options::MAX_ITEMS;
use crate::api::reading::{Field, FromField, Lazy, List, Result, keywords, request_type};
use crate::chat::Part;

#[derive(JsonSchema)]
#[serde(untagged)]
pub enum Input<'a> {
    Text(&'a str),
    Items(List<InputItem<'a>, 0, MAX_ITEMS>),
}

impl<'a> FromField<'a> for Input<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        match field.value {
            Value::String(text) => Ok(Self::Text(text)),
            Value::Array(_) => field.read().map(Self::Items),
            _ => Err(field.must_be("a string or a list of items")),
        }
    }
}

keywords! {
    enum ItemType {
        Message = "message",
        Reasoning = "reasoning",
        Call = "function_call",
        Output = "function_call_output",
        CustomCall = "custom_tool_call",
        CustomOutput = "custom_tool_call_output",
        SearchCall = "tool_search_call",
        SearchOutput = "tool_search_output",
        AdditionalTools = "additional_tools",
        Reference = "item_reference",
    } else unsupported
}

#[derive(JsonSchema)]
#[serde(untagged)]
pub enum InputItem<'a> {
    Message(InputMessage<'a>),
    Reasoning(InputReasoning<'a>),
    Call(InputCall<'a>),
    CustomCall(CustomCall<'a>),
    SearchCall(SearchCall<'a>),
    Output(CallOutput<'a>),
    SearchOutput(SearchOutput<'a>),
    AdditionalTools(AdditionalTools<'a>),
    Reference(ItemReference<'a>),
}

impl<'a> FromField<'a> for InputItem<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        let is_bare_id = field.get("id").is_some() && field.get("role").is_none() && field.get("content").is_none();
        match field.member("type")? {
            None if is_bare_id => field.read().map(Self::Reference),
            None | Some(ItemType::Message) => field.read().map(Self::Message),
            Some(ItemType::Reasoning) => {
                let has_text =
                    ["content", "summary"].iter().any(|name| field.get(name).is_some_and(|text| !text.is_off()));
                if !has_text {
                    field.refuse_members(["encrypted_content"])?;
                }
                field.read().map(Self::Reasoning)
            }
            Some(ItemType::Call) => field.read().map(Self::Call),
            Some(ItemType::CustomCall) => field.read().map(Self::CustomCall),
            Some(ItemType::SearchCall) => field.read().map(Self::SearchCall),
            Some(ItemType::Output | ItemType::CustomOutput) => field.read().map(Self::Output),
            Some(ItemType::SearchOutput) => field.read().map(Self::SearchOutput),
            Some(ItemType::AdditionalTools) => field.read().map(Self::AdditionalTools),
            Some(ItemType::Reference) => field.read().map(Self::Reference),
        }
    }
}

keywords! {
    pub enum InputRole { System = "system", Developer = "developer", User = "user", Assistant = "assistant" }
}

request_type! {
    pub struct InputMessage<'a> {
        pub role: InputRole,
        pub content: InputText<'a>,
    }
    refuses [
        "tool_calls", "function_call", "tool_call_id", "reasoning_content", "reasoning", "thinking", "name",
    ] with "On this route calls, their outputs and reasoning are items of their own."
}

request_type! {
    pub struct InputReasoning<'a> {
        pub content: Option<InputText<'a>>,
        /// Used in place of `content` if that is empty.
        pub summary: Option<InputText<'a>>,
    }
    checks { r#type: ItemType }
}

request_type! {
    pub struct InputCall<'a> {
        pub call_id: &'a str,
        pub namespace: Option<&'a str>,
        pub name: &'a str,
        pub arguments: Lazy<'a, &'a str>,
    }
    checks { r#type: ItemType }
}

request_type! {
    pub struct CustomCall<'a> {
        pub call_id: &'a str,
        pub namespace: Option<&'a str>,
        pub name: &'a str,
        pub input: &'a str,
    }
    checks { r#type: ItemType }
}

request_type! {
    pub struct SearchCall<'a> {
        pub call_id: &'a str,
        pub arguments: Field<'a>,
    }
    checks { r#type: ItemType }
}

request_type! {
    /// The result of a function's call, or of a custom tool's.
    pub struct CallOutput<'a> {
        pub call_id: &'a str,
        pub output: InputText<'a>,
    }
    checks { r#type: ItemType }
}

request_type! {
    /// The tools that a search found. They are offered after the request's `tools`.
    pub struct SearchOutput<'a> {
        pub call_id: &'a str,
        pub tools: ToolList<'a>,
    }
    checks { r#type: ItemType }
}

request_type! {
    /// These tools are offered after the request's `tools`.
    pub struct AdditionalTools<'a> {
        pub tools: ToolList<'a>,
    }
    checks { r#type: ItemType }
}

request_type! {
    /// An output item of a stored response.
    pub struct ItemReference<'a> {
        pub id: Lazy<'a, &'a str>,
    }
    checks { r#type: Option<ItemType> }
}

#[derive(JsonSchema)]
#[serde(untagged)]
pub enum InputText<'a> {
    Text(&'a str),
    Parts(List<InputContentPart<'a>, 0, MAX_ITEMS>),
}

impl<'a> FromField<'a> for InputText<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        if field.value.is_array() { field.read().map(Self::Parts) } else { field.read().map(Self::Text) }
    }
}

impl InputText<'_> {
    pub fn parts(&self) -> Vec<Part> {
        let to_part = |part: &InputContentPart| match part {
            InputContentPart::Text(part) => Part::Text(part.text.to_owned()),
            InputContentPart::Image(image) => Part::Image(image.source()),
        };
        match self {
            Self::Text(text) => vec![Part::Text((*text).to_owned())],
            Self::Parts(List(parts)) => parts.iter().map(to_part).collect(),
        }
    }

    /// Joins the parts of what the model wrote, which has no images.
    pub fn joined(&self) -> Result<String> {
        let text_of = |part| match part {
            Part::Text(text) => Ok(text),
            Part::Image(image) => Err(ApiError::invalid(&image.field, "can't be in the assistant's text or reasoning")),
        };
        Ok(self.parts().into_iter().map(text_of).collect::<Result<Vec<_>>>()?.join("\n"))
    }
}

#[derive(JsonSchema)]
#[serde(untagged)]
pub enum InputContentPart<'a> {
    Text(InputPart<'a>),
    Image(InputImagePart),
}

impl<'a> FromField<'a> for InputContentPart<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        if field.value["type"] == "input_image" { field.read().map(Self::Image) } else { field.read().map(Self::Text) }
    }
}

keywords! {
    enum InputPartType { Input = "input_text", Output = "output_text", Reasoning = "reasoning_text", Summary = "summary_text", Text = "text" } else unsupported
}

request_type! {
    pub struct InputPart<'a> {
        text: &'a str,
    }
    checks { r#type: Option<InputPartType> }
}
