//! Prints expressions. An operator becomes a filter and not a function, so that a long chain such as `a + b + c` needs
//! no nesting, and no variable can shadow it.

use minijinja::Value;
use minijinja::machinery::ast::{BinOp, BinOpKind, Call, CallArg, Compare, CompareOpKind, Expr, Slice, UnaryOpKind};

use super::Printer;
use crate::chat::jinja::operators::{ADD, COMPARE, COMPARE_AND_KEEP, CONCATENATE, ITERATE, KEPT, REMAINDER, SLICE};

/// How tightly an expression binds, from loosest to tightest. The parser's depth is limited, so parentheses are printed
/// only where they are needed.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Precedence {
    Conditional,
    Or,
    And,
    Not,
    Comparison,
    Sum,
    Product,
    Power,
    Filter,
    Negation,
    Postfix,
}

/// How a binary operator is printed.
enum Form {
    /// minijinja's own operator, with its precedence and the precedence that its right operand needs.
    Native(&'static str, Precedence, Precedence),
    Filter(&'static str),
    Comparison(&'static str),
}

fn form(operator: BinOpKind) -> Form {
    match operator {
        BinOpKind::ScOr => Form::Native(" or ", Precedence::Or, Precedence::And),
        BinOpKind::ScAnd => Form::Native(" and ", Precedence::And, Precedence::Not),
        BinOpKind::Eq => Form::Native(" == ", Precedence::Comparison, Precedence::Sum),
        BinOpKind::Ne => Form::Native(" != ", Precedence::Comparison, Precedence::Sum),
        BinOpKind::Sub => Form::Native(" - ", Precedence::Sum, Precedence::Product),
        BinOpKind::Mul => Form::Native(" * ", Precedence::Product, Precedence::Power),
        BinOpKind::Div => Form::Native(" / ", Precedence::Product, Precedence::Power),
        BinOpKind::FloorDiv => Form::Native(" // ", Precedence::Product, Precedence::Power),
        BinOpKind::Pow => Form::Native(" ** ", Precedence::Power, Precedence::Filter),
        BinOpKind::Add => Form::Filter(ADD),
        BinOpKind::Rem => Form::Filter(REMAINDER),
        BinOpKind::Concat => Form::Filter(CONCATENATE),
        BinOpKind::Lt => Form::Comparison("<"),
        BinOpKind::Lte => Form::Comparison("<="),
        BinOpKind::Gt => Form::Comparison(">"),
        BinOpKind::Gte => Form::Comparison(">="),
        BinOpKind::In => Form::Comparison("in"),
    }
}

fn symbol(operator: CompareOpKind) -> &'static str {
    match operator {
        CompareOpKind::Eq => "==",
        CompareOpKind::Ne => "!=",
        CompareOpKind::Lt => "<",
        CompareOpKind::Lte => "<=",
        CompareOpKind::Gt => ">",
        CompareOpKind::Gte => ">=",
        CompareOpKind::In => "in",
        CompareOpKind::NotIn => "not in",
    }
}

/// Returns the precedence of `expression` in its rewritten form.
fn precedence(expression: &Expr<'_>) -> Precedence {
    match expression {
        Expr::IfExpr(_) => Precedence::Conditional,
        Expr::Compare(_) => Precedence::And,
        Expr::UnaryOp(unary) => match unary.op {
            UnaryOpKind::Not => Precedence::Not,
            UnaryOpKind::Neg => Precedence::Negation,
        },
        Expr::BinOp(binary) => match form(binary.op) {
            Form::Native(_, own, _) => own,
            Form::Filter(_) | Form::Comparison(_) => Precedence::Filter,
        },
        Expr::Filter(_) | Expr::Test(_) | Expr::Slice(_) => Precedence::Filter,
        // A dot right after a number would be read as its decimal point.
        Expr::Const(constant) if constant.value.is_number() => Precedence::Negation,
        Expr::Const(_) | Expr::Var(_) | Expr::List(_) | Expr::Tuple(_) | Expr::Map(_) => Precedence::Postfix,
        Expr::GetAttr(_) | Expr::GetItem(_) | Expr::Call(_) => Precedence::Postfix,
    }
}

impl Printer {
    /// Prints `expression` in a place that needs at least the precedence `needed`.
    pub(super) fn operand(&mut self, expression: &Expr<'_>, needed: Precedence) {
        if precedence(expression) >= needed {
            self.expression(expression);
        } else {
            self.write("(");
            self.expression(expression);
            self.write(")");
        }
    }

    pub(super) fn expression(&mut self, expression: &Expr<'_>) {
        match expression {
            Expr::Var(variable) => {
                self.move_to(variable.span());
                self.variable(variable.id, true);
            }
            Expr::Const(constant) => {
                self.move_to(constant.span());
                self.constant(&constant.value);
            }
            Expr::Slice(slice) => self.slice(slice),
            Expr::UnaryOp(unary) => {
                self.write(if matches!(unary.op, UnaryOpKind::Not) { "not " } else { "-" });
                self.operand(&unary.expr, precedence(expression));
            }
            Expr::BinOp(binary) => self.binary(binary),
            Expr::Compare(chain) => self.comparison_chain(chain),
            Expr::IfExpr(choice) => {
                self.operand(&choice.true_expr, Precedence::Or);
                self.write(" if ");
                self.operand(&choice.test_expr, Precedence::Or);
                if let Some(otherwise) = &choice.false_expr {
                    self.write(" else ");
                    self.expression(otherwise);
                }
            }
            Expr::Filter(filter) => {
                // The first filter of a block has no input.
                if let Some(input) = &filter.expr {
                    self.operand(input, Precedence::Filter);
                    self.write("|");
                }
                self.move_to(filter.span());
                self.write(filter.name);
                self.arguments(&filter.args);
            }
            Expr::Test(test) => {
                self.operand(&test.expr, Precedence::Filter);
                self.write(" is ");
                self.write(test.name);
                self.arguments(&test.args);
            }
            Expr::GetAttr(attribute) => {
                self.operand(&attribute.expr, Precedence::Postfix);
                self.write(".");
                self.write(attribute.name);
            }
            Expr::GetItem(item) => {
                self.operand(&item.expr, Precedence::Postfix);
                self.write("[");
                self.expression(&item.subscript_expr);
                self.write("]");
            }
            Expr::Call(call) => self.call(call),
            Expr::List(list) => self.sequence("[", &list.items, "]"),
            Expr::Tuple(tuple) => self.sequence("(", &tuple.items, ")"),
            Expr::Map(map) => {
                self.write("{");
                for (key, value) in map.keys.iter().zip(&map.values) {
                    self.expression(key);
                    self.write(": ");
                    self.expression(value);
                    self.write(", ");
                }
                self.write("}");
            }
        }
    }

    /// Prints what a loop runs over.
    pub(super) fn iterable(&mut self, expression: &Expr<'_>) {
        self.open_filter(expression, ITERATE);
        self.write(")");
    }

    pub(super) fn call(&mut self, call: &Call<'_>) {
        self.operand(&call.expr, Precedence::Postfix);
        match (&call.expr, call.args.as_slice()) {
            (Expr::Var(function), [CallArg::Pos(items)]) if function.id == "loop" => {
                self.write("(");
                self.iterable(items);
                self.write(")");
            }
            _ => self.arguments(&call.args),
        }
    }

    pub(super) fn string(&mut self, text: &str) {
        self.write("\"");
        for letter in text.chars() {
            match letter {
                '"' | '\\' | '\n' | '\r' => self.out.extend(letter.escape_default()),
                _ => self.out.push(letter),
            }
        }
        self.write("\"");
    }

    fn constant(&mut self, value: &Value) {
        if let Some(text) = value.as_str() {
            self.string(text);
        } else if f64::try_from(value.clone()).is_ok_and(f64::is_infinite) {
            // Infinity has no name in a template.
            self.write("1e999");
        } else {
            self.write(&format!("{value:?}"));
        }
    }

    /// Prints a comma after every item, because a tuple of one needs it.
    fn sequence(&mut self, opening: &str, items: &[Expr<'_>], closing: &str) {
        self.write(opening);
        for item in items {
            self.expression(item);
            self.write(", ");
        }
        self.write(closing);
    }

    fn arguments(&mut self, arguments: &[CallArg<'_>]) {
        self.write("(");
        for argument in arguments {
            match argument {
                CallArg::Pos(_) => {}
                CallArg::Kwarg(name, _) => self.write(&format!("{name}=")),
                CallArg::PosSplat(_) => self.write("*"),
                CallArg::KwargSplat(_) => self.write("**"),
            }
            let (CallArg::Pos(value)
            | CallArg::Kwarg(_, value)
            | CallArg::PosSplat(value)
            | CallArg::KwargSplat(value)) = argument;
            self.expression(value);
            self.write(", ");
        }
        self.write(")");
    }

    /// Prints `input|filter(`.
    fn open_filter(&mut self, input: &Expr<'_>, filter: &str) {
        self.operand(input, Precedence::Filter);
        self.write(&format!("|{filter}("));
    }

    fn binary(&mut self, binary: &BinOp<'_>) {
        match form(binary.op) {
            Form::Native(symbol, own, right) => {
                // Without parentheses, `(a == b) == c` would become a chain.
                let left = if own == Precedence::Comparison { right } else { own };
                self.operand(&binary.left, left);
                self.write(symbol);
                self.operand(&binary.right, right);
            }
            Form::Filter(filter) => {
                self.open_filter(&binary.left, filter);
                self.expression(&binary.right);
                self.write(")");
            }
            Form::Comparison(symbol) => {
                self.open_filter(&binary.left, COMPARE);
                self.comparison_arguments(symbol, &binary.right);
            }
        }
    }

    /// Prints `a < b < c` as `a < b and b < c`. Each comparison keeps its right operand for the next, so that no
    /// operand is evaluated twice.
    fn comparison_chain(&mut self, chain: &Compare<'_>) {
        self.open_filter(&chain.expr, COMPARE_AND_KEEP);
        for (index, link) in chain.ops.iter().enumerate() {
            if index > 0 {
                self.write(&format!(" and none|{KEPT}|{COMPARE_AND_KEEP}("));
            }
            self.comparison_arguments(symbol(link.op), &link.expr);
        }
    }

    fn comparison_arguments(&mut self, symbol: &str, right: &Expr<'_>) {
        self.string(symbol);
        self.write(", ");
        self.expression(right);
        self.write(")");
    }

    fn slice(&mut self, slice: &Slice<'_>) {
        self.open_filter(&slice.expr, SLICE);
        for bound in [&slice.start, &slice.stop, &slice.step] {
            match bound {
                Some(bound) => self.expression(bound),
                None => self.write("none"),
            }
            self.write(", ");
        }
        self.write(")");
    }
}
