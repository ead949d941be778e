//! Walks over syntax trees.
//!
//! sqlparser compiles its whole walk again for each type of visitor, at some 400 KB a time. These functions hide the
//! visitor's type, so that there is one copy.

use std::ops::ControlFlow;

use sqlparser::ast::{
    Expr, ObjectName, Query, Select, Statement, TableFactor, ValueWithSpan, Visit, VisitMut, VisitorMut,
    visit_expressions, visit_relations,
};

/// Any visitor, whatever it breaks with.
struct Erased<'a>(&'a mut dyn VisitorMut<Break = ()>);

/// Keeps what a visitor breaks with.
struct Keeping<'a, V: VisitorMut> {
    visitor: &'a mut V,
    broke_with: Option<V::Break>,
}

macro_rules! forward {
    ($($method:ident($node:ty)),* $(,)?) => {
        impl VisitorMut for Erased<'_> {
            type Break = ();

            $(fn $method(&mut self, node: &mut $node) -> ControlFlow<()> {
                self.0.$method(node)
            })*
        }

        impl<V: VisitorMut> VisitorMut for Keeping<'_, V> {
            type Break = ();

            $(fn $method(&mut self, node: &mut $node) -> ControlFlow<()> {
                self.visitor.$method(node).map_break(|value| self.broke_with = Some(value))
            })*
        }
    };
}

forward!(
    pre_visit_query(Query),
    post_visit_query(Query),
    pre_visit_select(Select),
    post_visit_select(Select),
    pre_visit_relation(ObjectName),
    post_visit_relation(ObjectName),
    pre_visit_table_factor(TableFactor),
    post_visit_table_factor(TableFactor),
    pre_visit_expr(Expr),
    post_visit_expr(Expr),
    pre_visit_statement(Statement),
    post_visit_statement(Statement),
    pre_visit_value(ValueWithSpan),
    post_visit_value(ValueWithSpan),
);

/// Use it in place of [`VisitMut::visit`].
pub fn walk<V: VisitorMut>(tree: &mut impl VisitMut, visitor: &mut V) -> ControlFlow<V::Break> {
    let mut keeping = Keeping { visitor, broke_with: None };
    let _ = tree.visit(&mut Erased(&mut keeping));
    keeping.broke_with.map_or(ControlFlow::Continue(()), ControlFlow::Break)
}

/// Changes each expression, the innermost first.
pub fn change_expressions(tree: &mut impl VisitMut, mut change: impl FnMut(&mut Expr)) {
    struct Change<'a>(&'a mut dyn FnMut(&mut Expr));

    impl VisitorMut for Change<'_> {
        type Break = ();

        fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
            self.0(expr);
            ControlFlow::Continue(())
        }
    }
    let _ = tree.visit(&mut Erased(&mut Change(&mut change)));
}

/// Tests the expressions up to the first that passes.
pub fn any_expression(tree: &impl Visit, mut test: impl FnMut(&Expr) -> bool) -> bool {
    let visit: &mut dyn FnMut(&Expr) -> ControlFlow<()> = &mut |expr| break_if(test(expr));
    visit_expressions(tree, visit).is_break()
}

/// The same for the names of tables.
pub fn any_table(tree: &impl Visit, test: impl Fn(&ObjectName) -> bool) -> bool {
    let visit: &mut dyn FnMut(&ObjectName) -> ControlFlow<()> = &mut |name| break_if(test(name));
    visit_relations(tree, visit).is_break()
}

fn break_if(is_found: bool) -> ControlFlow<()> {
    if is_found { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
}
