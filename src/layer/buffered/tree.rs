//! Treaps over a table of free ranges. Each range can be in two: by address and by size.

use crate::sys::Zeroable;
use core::hint::select_unpredictable;

/// An index into the table. Zero is no node.
pub(super) type NodeId = u32;

#[derive(Clone, Copy, Default)]
pub(super) struct Node {
    pub(super) start: usize,
    pub(super) size: usize,
    /// One more than the node's bin, or zero if it is in none. Unused nodes chain through it.
    pub(super) bin: u32,
    /// By order.
    links: [Links; 2],
}

/// With a link to the parent, a node is added or removed in a few steps, whatever the tree's size.
#[derive(Clone, Copy, Default)]
struct Links {
    children: [NodeId; 2],
    parent: NodeId,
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
    #[inline(always)]
    fn links(self, nodes: &mut [Node], id: NodeId) -> &mut Links {
        &mut nodes[id as usize].links[self as usize]
    }

    /// Adds `id` between two neighbours, which [`around`](Self::around) has found.
    #[inline(always)]
    pub(super) fn insert(
        self,
        nodes: &mut [Node],
        root: &mut NodeId,
        id: NodeId,
        [before, after]: [NodeId; 2],
    ) {
        // One of two neighbours is always below the other, and has no child on the side between.
        let is_right = before != 0 && self.links(nodes, before).children[1] == 0;
        let mut parent = if is_right { before } else { after };
        *self.links(nodes, id) = Links { children: [0, 0], parent };
        match parent {
            0 => *root = id,
            _ => self.links(nodes, parent).children[usize::from(is_right)] = id,
        }
        while parent != 0 && priority(id) > priority(parent) {
            self.lift(nodes, root, id);
            parent = self.links(nodes, id).parent;
        }
    }

    /// `id` is in the tree.
    #[inline(always)]
    pub(super) fn remove(self, nodes: &mut [Node], root: &mut NodeId, id: NodeId) {
        loop {
            let Links { children: [left, right], parent } = *self.links(nodes, id);
            if left == 0 || right == 0 {
                return self.replace_child(nodes, root, parent, id, left | right);
            }
            self.lift(nodes, root, if priority(left) > priority(right) { left } else { right });
        }
    }

    /// Rotates `id` above its parent.
    fn lift(self, nodes: &mut [Node], root: &mut NodeId, id: NodeId) {
        let parent = self.links(nodes, id).parent;
        let Links { children, parent: grandparent } = *self.links(nodes, parent);
        let side = usize::from(children[1] == id);
        let inner = core::mem::replace(&mut self.links(nodes, id).children[1 - side], parent);
        self.links(nodes, parent).children[side] = inner;
        // Node zero is no node, so its links may be written.
        self.links(nodes, inner).parent = parent;
        self.links(nodes, parent).parent = id;
        self.replace_child(nodes, root, grandparent, parent, id);
    }

    #[inline(always)]
    fn replace_child(
        self,
        nodes: &mut [Node],
        root: &mut NodeId,
        parent: NodeId,
        old: NodeId,
        new: NodeId,
    ) {
        self.links(nodes, new).parent = parent;
        let children = &mut self.links(nodes, parent).children;
        *(if parent == 0 { root } else { &mut children[usize::from(children[1] == old)] }) = new;
    }

    /// The last node for which `is_past` is false, and the first for which it is true.
    #[inline(always)]
    pub(super) fn around(
        self,
        nodes: &[Node],
        root: NodeId,
        is_past: impl Fn(&Node) -> bool,
    ) -> [NodeId; 2] {
        let (mut found, mut id) = ([0, 0], root);
        while id != 0 {
            let past = is_past(&nodes[id as usize]);
            // Which way it goes is a toss-up, so a branch would mostly be mispredicted.
            found = [
                select_unpredictable(past, found[0], id),
                select_unpredictable(past, id, found[1]),
            ];
            let [left, right] = nodes[id as usize].links[self as usize].children;
            id = select_unpredictable(past, left, right);
        }
        found
    }
}
