//! Hands log lines to a thread of their own, and drops those that it has no room for.
//!
//! tracing-appender (0.2.6) does nearly this. But with a full queue its guard ends in a `println!`, which hangs
//! under `2>&1`, and it does not count the lines that fail to be written (src/non_blocking.rs, src/worker.rs).

use std::{
    io::{self, Write},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
        mpsc::{self, Receiver, SyncSender},
    },
    thread,
    time::{Duration, Instant},
};

const FLUSH_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Each write to it is one line, which is written whole and in order, or not at all.
pub(super) struct LineQueue {
    lines: SyncSender<Vec<u8>>,
    counts: Arc<Counts>,
}

#[derive(Default)]
struct Counts {
    /// Queued, or being written.
    waiting: AtomicU64,
    dropped: AtomicU64,
}

impl LineQueue {
    pub(super) fn start(out: impl Write + Send + 'static, capacity: usize) -> Self {
        let (lines, queued) = mpsc::sync_channel(capacity);
        let counts = Arc::new(Counts::default());
        let shared = Arc::clone(&counts);
        // Without the thread, every line counts as dropped.
        _ = thread::Builder::new().name("log".into()).spawn(move || write_lines(&queued, out, &shared));
        Self { lines, counts }
    }

    pub(super) fn dropped_lines(&self) -> u64 {
        self.counts.dropped.load(SeqCst)
    }

    pub(super) fn wait_until_written(&self, timeout: Duration) {
        let start = Instant::now();
        while self.counts.waiting.load(SeqCst) > 0 && start.elapsed() < timeout {
            thread::sleep(FLUSH_POLL_INTERVAL);
        }
    }
}

impl Write for &LineQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.counts.waiting.fetch_add(1, SeqCst);
        if self.lines.try_send(line.to_vec()).is_err() {
            self.counts.dropped.fetch_add(1, SeqCst);
            self.counts.waiting.fetch_sub(1, SeqCst);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_lines(queued: &Receiver<Vec<u8>>, mut out: impl Write, counts: &Counts) {
    let mut reported = 0;
    for line in queued {
        if out.write_all(&line).is_err() {
            counts.dropped.fetch_add(1, SeqCst);
        } else if counts.waiting.load(SeqCst) == 1 {
            // The reader has caught up, and can be told what it missed.
            let dropped = counts.dropped.load(SeqCst);
            if dropped > reported {
                tracing::warn!("{} log lines were dropped, as the log did not take them", dropped - reported);
                reported = dropped;
            }
        }
        counts.waiting.fetch_sub(1, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_that_an_unread_pipe_has_no_room_for_are_counted_and_the_rest_keep_their_order() {
        const LINES: u64 = 5_000;
        let (reader, writer) = io::pipe().unwrap();
        let queue = LineQueue::start(writer, 100);
        for number in 0..LINES {
            (&queue).write_all(format!("{number:>999}\n").as_bytes()).unwrap();
        }
        queue.wait_until_written(Duration::from_millis(10));
        let dropped = queue.dropped_lines();
        drop(queue);

        let text = io::read_to_string(reader).unwrap();
        let numbers: Vec<u64> = text.lines().map(|line| line.trim().parse().unwrap()).collect();
        assert!(dropped > 0 && numbers.len() >= 100 && numbers.is_sorted());
        assert_eq!(numbers.len() as u64 + dropped, LINES);
    }

    #[test]
    fn lines_that_cannot_be_written_are_counted() {
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        let queue = LineQueue::start(writer, 100);
        (&queue).write_all(b"lost\n").unwrap();
        queue.wait_until_written(Duration::MAX);
        assert_eq!(queue.dropped_lines(), 1);
    }
}
