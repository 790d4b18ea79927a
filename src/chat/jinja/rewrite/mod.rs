//! Rewrites a template so that minijinja evaluates it as Jinja2 does.
//!
//! minijinja's operators can't be overridden. The template is therefore parsed and printed again, with a call to one of
//! the filters in [`super::operators`] in place of each operator that differs from Python's. The parser has already
//! applied white-space control, and text is printed as a string literal, so the result consists of tags alone. Line
//! breaks inside the tags keep each part on its original line, for error messages.

mod expressions;

use expressions::Precedence;
use minijinja::Error;
use minijinja::machinery::ast::{CallBlock, Expr, ForLoop, IfCond, Macro, Spanned, Stmt};
use minijinja::machinery::{Span, parse};
use minijinja::syntax::SyntaxConfig;

use super::macros::{KWARGS, VARARGS, VARIADIC};

pub fn rewrite(name: &str, source: &str, syntax: SyntaxConfig) -> Result<String, Error> {
    let template = parse(source, name, syntax)?;
    let mut printer = Printer { out: String::new(), line: 1, mentions: Vec::new() };
    printer.statement(&template);
    Ok(printer.out)
}

struct Printer {
    out: String,
    /// The line on which `out` ends.
    line: u16,
    /// The mentions of `varargs` and `kwargs` so far, in order.
    mentions: Vec<Mention>,
}

struct Mention {
    name: &'static str,
    is_read: bool,
}

impl Printer {
    fn write(&mut self, text: &str) {
        self.out.push_str(text);
    }

    fn move_to(&mut self, span: Span) {
        while self.line < span.start_line {
            self.out.push('\n');
            self.line += 1;
        }
    }

    fn open_tag(&mut self, opening: &str, span: Span) {
        self.write(opening);
        self.move_to(span);
    }

    fn open_statement(&mut self, keyword: &str, span: Span) {
        self.open_tag("{% ", span);
        self.write(keyword);
        self.write(" ");
    }

    /// Closes the open tag, and prints the statements that follow it.
    fn body(&mut self, statements: &[Stmt<'_>]) {
        self.write(" %}");
        for statement in statements {
            self.statement(statement);
        }
    }

    /// Prints a tag that fails only if it is reached, so a template stays usable for the chats that don't reach it.
    fn refusal(&mut self, message: &str, span: Span) {
        self.open_tag("{{ ", span);
        self.write("raise_exception(");
        self.string(message);
        self.write(") }}");
    }

    fn statement(&mut self, statement: &Stmt<'_>) {
        const NO_OTHER_TEMPLATES: &str = "a chat template can't load another template";
        match statement {
            Stmt::Template(template) => {
                for child in &template.children {
                    self.statement(child);
                }
            }
            Stmt::EmitRaw(text) => {
                self.open_tag("{{ ", text.span());
                self.string(text.raw);
                self.write(" }}");
            }
            Stmt::EmitExpr(emit) => {
                self.open_tag("{{ ", emit.span());
                self.expression(&emit.expr);
                self.write(" }}");
            }
            Stmt::ForLoop(for_loop) => self.for_loop(for_loop),
            Stmt::IfCond(condition) => self.condition(condition),
            Stmt::WithBlock(block) => {
                self.open_statement("with", block.span());
                for (index, (target, value)) in block.assignments.iter().enumerate() {
                    if index > 0 {
                        self.write(", ");
                    }
                    self.assignment(target, value);
                }
                self.body(&block.body);
                self.write("{% endwith %}");
            }
            Stmt::Set(set) => {
                self.open_statement("set", set.span());
                self.assignment(&set.target, &set.expr);
                self.write(" %}");
            }
            Stmt::SetBlock(block) => {
                self.open_statement("set", block.span());
                self.target(&block.target);
                if let Some(filter) = &block.filter {
                    self.write("|");
                    self.expression(filter);
                }
                self.body(&block.body);
                self.write("{% endset %}");
            }
            Stmt::AutoEscape(block) => {
                // Our formatter and filters never escape, so the text would silently differ from Jinja2's.
                self.open_statement("autoescape", block.span());
                self.write("raise_exception('autoescape is not supported') if ");
                self.operand(&block.enabled, Precedence::Or);
                self.write(" else false");
                self.body(&block.body);
                self.write("{% endautoescape %}");
            }
            Stmt::FilterBlock(block) => {
                self.open_statement("filter", block.span());
                self.expression(&block.filter);
                self.body(&block.body);
                self.write("{% endfilter %}");
            }
            Stmt::Block(block) => {
                self.open_statement("block", block.span());
                self.write(block.name);
                if block.required {
                    self.write(" required %}");
                } else {
                    self.body(&block.body);
                }
                self.write("{% endblock %}");
            }
            Stmt::Macro(definition) => self.macro_definition(definition),
            Stmt::CallBlock(block) => self.call_block(block),
            Stmt::Continue(_) => self.write("{% continue %}"),
            Stmt::Break(_) => self.write("{% break %}"),
            Stmt::Do(tag) => self.refusal("transformers has no `do` statement", tag.span()),
            Stmt::Import(tag) => self.refusal(NO_OTHER_TEMPLATES, tag.span()),
            Stmt::FromImport(tag) => self.refusal(NO_OTHER_TEMPLATES, tag.span()),
            Stmt::Extends(tag) => self.refusal(NO_OTHER_TEMPLATES, tag.span()),
            Stmt::Include(tag) => self.refusal(NO_OTHER_TEMPLATES, tag.span()),
        }
    }

    fn for_loop(&mut self, for_loop: &Spanned<ForLoop<'_>>) {
        self.open_statement("for", for_loop.span());
        self.target(&for_loop.target);
        self.write(" in ");
        self.iterable(&for_loop.iter);
        if let Some(test) = &for_loop.filter_expr {
            self.write(" if ");
            self.expression(test);
        }
        if for_loop.recursive {
            self.write(" recursive");
        }
        self.body(&for_loop.body);
        self.else_branch(&for_loop.else_body);
        self.write("{% endfor %}");
    }

    fn condition(&mut self, first: &Spanned<IfCond<'_>>) {
        let mut branch = first;
        let mut keyword = "if";
        loop {
            self.open_statement(keyword, branch.span());
            self.operand(&branch.expr, Precedence::Or);
            self.body(&branch.true_body);
            // A long chain of `elif` would exceed the parser's depth if it were printed as nested statements.
            let [Stmt::IfCond(next)] = branch.false_body.as_slice() else { break };
            branch = next;
            keyword = "elif";
        }
        self.else_branch(&branch.false_body);
        self.write("{% endif %}");
    }

    fn else_branch(&mut self, statements: &[Stmt<'_>]) {
        if !statements.is_empty() {
            self.write("{% else");
            self.body(statements);
        }
    }

    fn assignment(&mut self, target: &Expr<'_>, value: &Expr<'_>) {
        self.target(target);
        self.write(" = ");
        self.expression(value);
    }

    fn target(&mut self, target: &Expr<'_>) {
        match target {
            Expr::Var(variable) => self.variable(variable.id, false),
            Expr::List(list) => {
                self.write("(");
                for item in &list.items {
                    self.target(item);
                    self.write(", ");
                }
                self.write(")");
            }
            attribute => self.expression(attribute),
        }
    }

    fn variable(&mut self, id: &str, is_read: bool) {
        if let Some(name) = [VARARGS, KWARGS].into_iter().find(|name| *name == id) {
            self.mentions.push(Mention { name, is_read });
        }
        self.write(id);
    }

    /// Returns whether `name` is read before it is bound, among the mentions from `start` on. That is how Jinja2
    /// decides that a macro takes extra arguments.
    fn reads_unbound(&self, name: &str, start: usize) -> bool {
        self.mentions[start..].iter().find(|mention| mention.name == name).is_some_and(|mention| mention.is_read)
    }

    /// Prints each parameter with a comma after it, so that more can follow.
    fn parameters(&mut self, definition: &Macro<'_>) {
        let required = definition.args.len() - definition.defaults.len();
        for (index, parameter) in definition.args.iter().enumerate() {
            match index.checked_sub(required) {
                Some(optional) => self.assignment(parameter, &definition.defaults[optional]),
                None => self.target(parameter),
            }
            self.write(", ");
        }
    }

    /// A macro that reads `varargs` or `kwargs` gets them as parameters, and a wrapper that fills them.
    fn macro_definition(&mut self, definition: &Spanned<Macro<'_>>) {
        let name = definition.name;
        let first_mention = self.mentions.len();
        self.open_statement("macro", definition.span());
        self.write(name);
        self.write("(");
        self.parameters(definition);
        let end_of_parameters = self.out.len();
        self.write(")");
        self.body(&definition.body);
        self.write("{% endmacro %}");

        let has_varargs = self.reads_unbound(VARARGS, first_mention);
        let has_kwargs = self.reads_unbound(KWARGS, first_mention);
        if has_varargs {
            self.out.insert_str(end_of_parameters, &format!("{VARARGS}=none, "));
        }
        if has_kwargs {
            self.out.insert_str(end_of_parameters, &format!("{KWARGS}=none, "));
        }
        if has_varargs || has_kwargs {
            self.write(&format!("{{% set {name} = {name}|{VARIADIC}({has_varargs}, {has_kwargs}) %}}"));
        }
    }

    fn call_block(&mut self, block: &Spanned<CallBlock<'_>>) {
        self.open_statement("call", block.span());
        self.write("(");
        self.parameters(&block.macro_decl);
        self.write(") ");
        self.call(&block.call);
        let first_mention = self.mentions.len();
        self.body(&block.macro_decl.body);
        self.write("{% endcall %}");

        // The block's body is a macro without a name, so it can't be wrapped.
        for name in [VARARGS, KWARGS] {
            if self.reads_unbound(name, first_mention) {
                self.refusal(&format!("`{name}` is not supported in a call block"), block.span());
            }
        }
    }
}
