//! Builds the conversation so far, from a request's items and from the responses that the tenant has stored.

use serde_json::Value;

use super::calls::{SEARCH_NAME, custom_arguments, flat_name};
use super::input::{Input, InputItem, InputMessage, InputReasoning, InputRole, InputText};
use super::reply::response_id_of;
use super::toolbox::Toolbox;
use super::tools::Tool;
use crate::api::error::ApiError;
use crate::api::reading::{Field, Lazy, List, Result, UNLIMITED};
use crate::api::response_store::ResponsePart;
use crate::chat::{EarlierCall, Message, Messages, Part, Role};

const PREVIOUS: &str = "previous_response_id";

pub struct History {
    /// The messages, without the instructions.
    pub messages: Messages,
    pub toolbox: Toolbox,
}

impl History {
    /// Starts from the conversation of the stored response `id`.
    pub fn resume(&mut self, body: &Field, id: &str) -> Result<()> {
        let read = |part| {
            let json = body.service.responses.read(body.parsing.budget.tenant(), id, part);
            let json = json.map_err(|error| error.with_param(PREVIOUS))?;
            body.parsing.admit_json(PREVIOUS, &json).map(|()| json)
        };
        self.messages = serde_json::from_slice(&read(ResponsePart::Messages)?).map_err(ApiError::internal)?;
        let loaded: Value = serde_json::from_slice(&read(ResponsePart::LoadedTools)?).map_err(ApiError::internal)?;
        let tools: List<Lazy<Tool>, 0, UNLIMITED> = Field::body(&loaded, body.parsing).read()?;
        self.toolbox.load(&tools.0).map_err(|error| error.with_param(PREVIOUS))?;
        Ok(())
    }

    pub fn add_input(&mut self, input: &Input) -> Result<()> {
        match input {
            Input::Text(text) => self.add_message(InputRole::User, &InputText::Text(text))?,
            Input::Items(List(items)) => items.iter().try_for_each(|item| self.add_item(item))?,
        }
        Ok(())
    }

    fn add_item(&mut self, item: &InputItem) -> Result<()> {
        match item {
            InputItem::Message(InputMessage { role, content }) => self.add_message(*role, content)?,
            InputItem::Reasoning(InputReasoning { content, summary, .. }) => {
                let texts =
                    [content, summary].into_iter().flatten().map(InputText::joined).collect::<Result<Vec<_>>>()?;
                self.messages.push_reasoning(&texts.into_iter().find(|text| !text.is_empty()).unwrap_or_default());
            }
            InputItem::Call(call) => {
                call.arguments.get()?;
                let arguments = call.arguments.field.call_arguments()?;
                self.add_call(call.call_id, flat_name(call.namespace, call.name), arguments);
            }
            InputItem::CustomCall(call) => {
                self.add_call(call.call_id, flat_name(call.namespace, call.name), custom_arguments(call.input));
            }
            InputItem::SearchCall(call) => {
                self.add_call(call.call_id, SEARCH_NAME.to_owned(), call.arguments.call_arguments()?);
            }
            InputItem::Output(result) => self.messages.push_tool_result(result.call_id, result.output.parts()),
            InputItem::SearchOutput(result) => {
                let names = self.toolbox.load(&result.tools.0)?;
                let listed = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
                self.messages.push_tool_result(result.call_id, vec![Part::Text(format!("Loaded tools: {listed}"))]);
            }
            InputItem::AdditionalTools(addition) => {
                self.toolbox.load(&addition.tools.0)?;
            }
            InputItem::Reference(reference) => self.add_stored_item(&reference.id.field, reference.id.get()?)?,
        }
        Ok(())
    }

    fn add_message(&mut self, role: InputRole, content: &InputText) -> Result<()> {
        match role {
            InputRole::Assistant => self.messages.push_assistant_text(&content.joined()?),
            InputRole::User => self.messages.0.push(Message::of_parts(Role::User, content.parts())),
            InputRole::System | InputRole::Developer => {
                self.messages.0.push(Message::of_parts(Role::System, content.parts()))
            }
        }
        Ok(())
    }

    fn add_call(&mut self, id: &str, name: String, arguments: Value) {
        self.messages.push_tool_call(EarlierCall { id: id.to_owned(), name, arguments });
    }

    /// Adds an item of a stored response. It is read, and its memory is charged, as if the client had sent it whole.
    fn add_stored_item(&mut self, field: &Field, id: &str) -> Result<()> {
        let json =
            field.service.responses.read(field.parsing.budget.tenant(), &response_id_of(id), ResponsePart::Item(id));
        let json = json.map_err(|error| error.with_param(field.path()))?;
        field.parsing.admit_json(field.path(), &json)?;
        let value: Value = serde_json::from_slice(&json).map_err(ApiError::internal)?;
        field.hold_copies(&value, 3)?;
        let item: InputItem = Field::body(&value, field.parsing).read()?;
        self.add_item(&item)
    }
}
