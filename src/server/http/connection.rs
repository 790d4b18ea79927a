//! A socket that times out a client that sends its request headers too slowly, or that stops reading. actix itself has
//! a timeout only for the headers of a connection's first request, and none for writes.

use std::cell::{Cell, RefCell};
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Sleep, sleep};

use crate::server::telemetry::Metrics;
use crate::server::tenant::Activity;

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Idle,
    ReadingHead,
    Answering,
}

/// Lets a handler tell its connection that the request's headers have arrived, and which tenant sent them.
#[derive(Clone, Default)]
pub struct ConnectionState {
    stage: Rc<Cell<Stage>>,
    tenant: Rc<RefCell<Activity>>,
}

impl ConnectionState {
    pub fn set_answering(&self, answering: bool) {
        self.stage.set(if answering { Stage::Answering } else { Stage::Idle });
    }

    pub fn set_tenant(&self, activity: Activity) {
        self.tenant.replace(activity);
    }
}

pub struct Connection {
    stream: TcpStream,
    pub state: ConnectionState,
    timeout: Duration,
    head_deadline: Pin<Box<Sleep>>,
    /// This deadline is set only while a write is blocked because the client's buffers are full.
    write_deadline: Option<Pin<Box<Sleep>>>,
    metrics: Arc<Metrics>,
}

impl Connection {
    pub fn new(stream: TcpStream, timeout: Duration, metrics: Arc<Metrics>) -> Self {
        stream.set_nodelay(true).ok();
        // Without a limit on unsent bytes, a write waits for megabytes to drain, and a slow reader looks like one that
        // has stopped.
        #[cfg(target_os = "linux")]
        socket2::SockRef::from(&stream).set_tcp_notsent_lowat(64 << 10).ok();
        metrics.server.connections.increment(1);
        let state = ConnectionState { stage: Rc::new(Cell::new(Stage::ReadingHead)), tenant: Rc::default() };
        Self { stream, state, timeout, head_deadline: Box::pin(sleep(timeout)), write_deadline: None, metrics }
    }

    /// Polls the write deadline. The deadline is extended for as long as the tenant keeps reading other replies.
    fn poll_write_deadline(&mut self, context: &mut Context) -> Poll<()> {
        let deadline = self.write_deadline.get_or_insert_with(|| Box::pin(sleep(self.timeout)));
        while deadline.as_mut().poll(context).is_ready() {
            let extended = self.state.tenant.borrow().latest().map(|latest| latest + self.timeout);
            match extended.filter(|&time| time > Instant::now()) {
                Some(time) => deadline.as_mut().reset(time.into()),
                None => return Poll::Ready(()),
            }
        }
        Poll::Pending
    }

    fn timed_out<T>(&self) -> Poll<io::Result<T>> {
        self.metrics.server.client_timeouts.increment(1);
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.metrics.server.connections.decrement(1);
    }
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.stream).poll_read(context, buffer);
        if read.is_ready() && self.state.stage.get() == Stage::Idle {
            self.state.stage.set(Stage::ReadingHead);
            self.head_deadline = Box::pin(sleep(self.timeout));
        }
        if self.state.stage.get() == Stage::ReadingHead && self.head_deadline.as_mut().poll(context).is_ready() {
            return self.timed_out();
        }
        read
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write(context, bytes);
        if written.is_ready() {
            self.write_deadline = None;
        } else if self.poll_write_deadline(context).is_ready() {
            // A zero linger resets the connection, so that the kernel drops what is unsent.
            socket2::SockRef::from(&self.stream).set_linger(Some(Duration::ZERO)).ok();
            return self.timed_out();
        }
        written
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
