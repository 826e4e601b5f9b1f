//! Stream capture, and the graphs that it makes.

use crate::stream::LEGACY;
use crate::work::Work;
use crate::*;
use std::thread::{self, ThreadId};

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

thread_local! {
    static THREAD_MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

pub(crate) struct Capture {
    /// `None` once an illegal call has broken the capture.
    work: Option<Vec<Work>>,
    mode: u32,
    thread: ThreadId,
}

impl Capture {
    pub fn add(&mut self, work: Work) -> Status {
        self.work.as_mut().map(|all| all.push(work)).ok_or(CAPTURE_INVALIDATED)
    }

    pub fn invalidate<T>(&mut self, code: Code) -> Result<T, Code> {
        self.work = None;
        Err(code)
    }
}

impl Card {
    /// The rule for calls such as `cuMemAlloc`, which the driver applies across all devices.
    pub fn check_no_capture(&mut self) -> Status {
        let mode = THREAD_MODE.get();
        for capture in self.streams.iter_mut().filter_map(|stream| stream.capture.as_mut()) {
            let own = capture.thread == thread::current().id() && capture.mode != RELAXED;
            if mode != RELAXED && (own || (mode == GLOBAL && capture.mode == GLOBAL)) {
                return capture.invalidate(CAPTURE_UNSUPPORTED);
            }
        }
        Ok(())
    }

    fn add_graph(&mut self, work: Vec<Work>) -> usize {
        let graph = self.new_handle();
        self.graphs.insert(graph, work);
        graph
    }
}

fn destroy(graph: usize) -> Status {
    card_of(graph)?.graphs.remove(&graph).map(drop).ok_or(INVALID_VALUE)
}

export! {
    fn cuThreadExchangeStreamCaptureMode(mode: *mut u32) {
        // SAFETY: the caller passes a pointer to one mode.
        let mode = unsafe { mode.as_mut() }.ok_or(INVALID_VALUE)?;
        *mode = THREAD_MODE.replace(*mode);
        Ok(())
    }

    fn cuStreamIsCapturing(stream: usize, out: Out<u32>) {
        let mut card = if stream >> DEVICE_SHIFT == 0 { current_card() } else { card_of(stream) }?;
        let index = card.stream(stream)?;
        let implicated = |other: &stream::Stream| other.blocking && other.capture.is_some();
        if stream <= LEGACY && card.streams.iter().any(implicated) {
            return Err(CAPTURE_IMPLICIT);
        }
        out.set(match &card.streams[index].capture {
            None => 0,
            Some(Capture { work: Some(_), .. }) => 1,
            Some(_) => 2,
        })
    }

    fn cuStreamBeginCapture_v2(stream: usize, mode: u32) {
        let mut card = current_card()?;
        let index = card.stream(stream)?;
        match &mut card.streams[index].capture {
            _ if stream <= LEGACY => Err(CAPTURE_UNSUPPORTED),
            Some(_) => Err(ILLEGAL_STATE),
            capture => {
                *capture = Some(Capture { work: Some(vec![]), mode, thread: thread::current().id() });
                Ok(())
            }
        }
    }

    fn cuStreamEndCapture(stream: usize, out: Out<usize>) {
        let mut card = current_card()?;
        let index = card.stream(stream)?;
        let capture = card.streams[index].capture.take().ok_or(ILLEGAL_STATE)?;
        if capture.mode != RELAXED && capture.thread != thread::current().id() {
            return Err(CAPTURE_WRONG_THREAD);
        }
        out.set(card.add_graph(capture.work.ok_or(CAPTURE_INVALIDATED)?))
    }

    fn cuGraphInstantiateWithFlags(out: Out<usize>, graph: usize, _flags: u64) {
        let mut card = current_card()?;
        let work = card.graphs.get(&graph).ok_or(INVALID_VALUE)?.clone();
        out.set(card.add_graph(work))
    }

    fn cuGraphLaunch(graph: usize, stream: usize) {
        let mut card = current_card()?;
        let work = card.graphs.get(&graph).ok_or(INVALID_VALUE)?.clone();
        work.into_iter().try_for_each(|work| card.submit(stream, work))
    }

    fn cuGraphDestroy(graph: usize) {
        destroy(graph)
    }

    fn cuGraphExecDestroy(graph: usize) {
        destroy(graph)
    }
}
