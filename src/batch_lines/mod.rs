//! Reads the lines of a batch's files. `verirow batch` and `verirow audit` share this, so that they agree on where a
//! line ends and on what it says.

mod members;
mod problem;
mod reader;

pub use members::Members;
pub use problem::LineProblem;
pub use reader::{Line, LineReader};
