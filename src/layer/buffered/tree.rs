//! Treaps over a table of free ranges. Each range can be in two: by address and by size.

use crate::sys::Zeroable;

/// An index into the table. Zero is no node.
pub(super) type NodeId = u32;

#[derive(Clone, Copy, Default)]
pub(super) struct Node {
    pub(super) start: usize,
    pub(super) size: usize,
    /// One more than the node's bin, or zero if it is in none. Unused nodes chain through it.
    pub(super) bin: u32,
    children: [[NodeId; 2]; 2],
}

// SAFETY: every field is made of integers.
unsafe impl Zeroable for Node {}

#[derive(Clone, Copy)]
pub(super) enum Order {
    ByAddress,
    BySize,
}

/// A hash of the id, so that the shape is balanced whatever the keys are.
fn priority(id: NodeId) -> u32 {
    let mixed = id.wrapping_mul(0x9E37_79B9);
    (mixed ^ mixed >> 15).wrapping_mul(0x85EB_CA6B)
}

impl Order {
    fn child(self, nodes: &[Node], id: NodeId, right: bool) -> NodeId {
        nodes[id as usize].children[self as usize][usize::from(right)]
    }

    fn set_child(self, nodes: &mut [Node], id: NodeId, right: bool, child: NodeId) {
        nodes[id as usize].children[self as usize][usize::from(right)] = child;
    }

    fn goes_right(self, nodes: &[Node], id: NodeId, of: NodeId) -> bool {
        let (node, other) = (&nodes[id as usize], &nodes[of as usize]);
        match self {
            Self::ByAddress => node.start > other.start,
            Self::BySize => (node.size, node.start) > (other.size, other.start),
        }
    }

    /// Returns the new root.
    pub(super) fn insert(self, nodes: &mut [Node], root: NodeId, id: NodeId) -> NodeId {
        if root == 0 {
            nodes[id as usize].children[self as usize] = [0, 0];
            return id;
        }
        let right = self.goes_right(nodes, id, root);
        let child = self.insert(nodes, self.child(nodes, root, right), id);
        if child == id && priority(id) > priority(root) {
            self.set_child(nodes, root, right, self.child(nodes, id, !right));
            self.set_child(nodes, id, !right, root);
            return id;
        }
        self.set_child(nodes, root, right, child);
        root
    }

    /// Returns the new root. `id` is in the tree.
    pub(super) fn remove(self, nodes: &mut [Node], root: NodeId, id: NodeId) -> NodeId {
        let joined = self.join(nodes, self.child(nodes, id, false), self.child(nodes, id, true));
        if root == id {
            return joined;
        }
        let mut parent = root;
        loop {
            let right = self.goes_right(nodes, id, parent);
            match self.child(nodes, parent, right) {
                child if child == id => break self.set_child(nodes, parent, right, joined),
                child => parent = child,
            }
        }
        root
    }

    fn join(self, nodes: &mut [Node], low: NodeId, high: NodeId) -> NodeId {
        if low == 0 || high == 0 {
            low | high
        } else if priority(low) > priority(high) {
            let joined = self.join(nodes, self.child(nodes, low, true), high);
            self.set_child(nodes, low, true, joined);
            low
        } else {
            let joined = self.join(nodes, low, self.child(nodes, high, false));
            self.set_child(nodes, high, false, joined);
            high
        }
    }

    /// The last node for which `is_past` is false, and the first for which it is true.
    #[inline]
    pub(super) fn around(
        self,
        nodes: &[Node],
        root: NodeId,
        is_past: impl Fn(&Node) -> bool,
    ) -> [NodeId; 2] {
        let (mut found, mut id) = ([0, 0], root);
        while id != 0 {
            let past = is_past(&nodes[id as usize]);
            found[usize::from(past)] = id;
            id = self.child(nodes, id, !past);
        }
        found
    }
}
