//! `call_tree`: each distinct path of calls.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, StructArray};
use arrow::datatypes::Int64Type;
use perfql_base::columns::Columns;
use perfql_base::stacks::Matching;
use perfql_udf::stacks::{CallTree, Cost, Node};

use super::{PerEvent, Result, Summary, field, values};

pub type TreeSummary = PerEvent<CallTree<i64>>;

impl Summary for TreeSummary {
    fn add(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        self.for_each_sample(arguments, |tree, sample, _| {
            tree.add(sample.stack, sample.period);
        })
    }

    fn merge(&mut self, state: &StructArray) -> Result<()> {
        let (own, total) = (values::<Int64Type>(state, "self")?, values::<Int64Type>(state, "total")?);
        let parents = field(state, "parent_row")?.as_primitive::<Int64Type>();
        // Our node for each row. A parent comes before its children.
        let mut nodes = Vec::new();
        for (row, ((event, function), parent)) in self.keys_of(state)?.into_iter().zip(parents).enumerate() {
            let parent = parent.map(|parent| nodes[parent as usize]);
            let cost = Cost { own: own[row], total: total[row] };
            nodes.push(self.parts[event].1.absorb(Node { parent, function, cost }));
        }
        Ok(())
    }

    fn state(&self) -> ArrayRef {
        let mut rows = Vec::new();
        for (event, tree) in self.by_event() {
            let first_row = rows.len() as i64;
            for node in tree.nodes() {
                let parent_row = node.parent.map(|parent| first_row + i64::from(parent));
                rows.push((event, node.function, (parent_row, node.cost)));
            }
        }
        self.state_of(&rows)
            .column("parent_row", |(_, _, (parent_row, _))| *parent_row)
            .column("self", |(_, _, (_, cost))| cost.own)
            .column("total", |(_, _, (_, cost))| cost.total)
            .into_struct()
    }

    fn size(&self) -> usize {
        self.reader.size() + self.parts.iter().map(|(_, tree)| tree.nodes().len() * 64).sum::<usize>()
    }
}

struct Row<'a> {
    event: Option<&'a str>,
    parent_id: Option<i64>,
    depth: u32,
    node: Node<i64>,
}

impl TreeSummary {
    pub fn table(&self) -> perfql_base::Result<RecordBatch> {
        let functions = &self.reader.functions;
        let matches = functions.matched(Matching::AnyBinary);
        let heaviest_first = |a: &Node<i64>, b: &Node<i64>| {
            let by_name = || functions.sort_key(a.function).cmp(&functions.sort_key(b.function));
            b.cost.total.cmp(&a.cost.total).then_with(by_name)
        };
        let mut rows = Vec::new();
        for (event, tree) in self.by_event() {
            let first_id = rows.len() as i64;
            for (node, depth) in tree.regrouped(&matches).depth_first(heaviest_first) {
                rows.push(Row {
                    event,
                    parent_id: node.parent.map(|parent| first_id + i64::from(parent)),
                    depth,
                    node,
                });
            }
        }
        Columns::of(&rows)
            .column("event", |row| row.event)
            .array("id", Arc::new(Int64Array::from_iter_values(0..rows.len() as i64)))
            .column("parent_id", |row| row.parent_id)
            .column("depth", |row| i64::from(row.depth))
            .column("symbol", |row| functions.symbol(row.node.function))
            .column("self", |row| row.node.cost.own)
            .column("total", |row| row.node.cost.total)
            .into_batch()
    }
}
