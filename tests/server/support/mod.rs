mod gpu;
mod joining;
mod paths;
mod reference;
mod replies;
mod server;
mod tiny_model;
mod tiny_tokenizer;
mod waiting;

pub use gpu::{SHIM_FOLDER, is_shim};
pub use joining::{assert_chunks_join, assert_joins, reply_in_every_form, texts};
pub use paths::fixtures;
pub use reference::log_softmax;
pub use replies::{Dump, bits, drafts, entries, floats, ids, list, merged};
pub use server::{CHAT, COMPLETIONS, GENERATE, Server, command, read_to_end, refusal};
pub use tiny_model::{Precision, STRIDE, TinyModel};
pub use tiny_tokenizer::{END_ID, THINKING_IDS, VOCABULARY, byte_ids, respelled_tokenizer, token_id, tokenizer_json};
pub use waiting::{output_of, wait_for, wait_until};
