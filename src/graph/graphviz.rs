//! A graph in Graphviz's DOT language.

use super::{Graph, Op};
use crate::dot::quoted;
use std::fmt::{self, Write};

impl Graph {
    /// Writes the graph for Graphviz, to draw with `dot -Tsvg`. Each variable is boxed with its
    /// slot and its assign op, and a node's tooltip is the line that made it.
    pub fn to_dot(&self) -> String {
        let mut dot = String::from(
            "digraph model {\n  node [fontname=sans, fontsize=10, shape=box, style=filled];\n",
        );
        let mut line = |line: fmt::Arguments<'_>| _ = writeln!(dot, "  {line};");
        let nodes = &self.structure.nodes;
        for (id, node) in nodes.iter().enumerate() {
            let colour = match node.op {
                Op::Input(_) => "lightblue",
                Op::Variable(_) => "khaki",
                Op::Slot(_) => "palegreen",
                Op::Assign | Op::Update => "lightsalmon",
                _ => "white",
            };
            let (label, tooltip) =
                (quoted(&format!("{}\n{}", node.op, node.ty)), quoted(&node.origin.to_string()));
            line(format_args!("n{id} [label={label}, tooltip={tooltip}, fillcolor={colour}]"));
            node.operands.iter().for_each(|operand| line(format_args!("n{operand} -> n{id}")));
        }
        for (id, node) in nodes.iter().enumerate().filter(|(_, node)| node.op == Op::Assign) {
            let members: String =
                node.operands.iter().map(|operand| format!("n{operand}; ")).collect();
            let name = node.operands.iter().find_map(|&operand| match nodes[operand].op {
                Op::Variable(index) => Some(self.variables()[index].name()),
                _ => None,
            });
            let label = quoted(name.unwrap_or_default());
            line(format_args!(
                "subgraph cluster{id} {{ label={label}; fontname=sans; color=grey; {members}n{id} }}"
            ));
        }
        for (index, entry) in self.entries().iter().enumerate() {
            for (position, output) in entry.outputs().iter().enumerate() {
                let label = quoted(&format!("{}: {}", entry.name(), output.name()));
                line(format_args!(
                    "o{index}_{position} [label={label}, shape=ellipse, fillcolor=lightblue]"
                ));
                line(format_args!("n{} -> o{index}_{position}", output.node));
            }
        }
        dot + "}\n"
    }
}
