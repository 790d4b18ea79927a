//! The connections to the store. Every call blocks, so none is made from a step or from an async thread.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use metrics::Gauge;
use parking_lot::Mutex;
use redis::{Client, Connection, ErrorKind, RedisError, RedisResult};

const TIMEOUT: Duration = Duration::from_secs(1);
const MAX_IDLE_CONNECTIONS: usize = 8;

#[derive(Clone)]
pub struct StoreAddress(Client);

impl StoreAddress {
    /// Checks a URL, and that its store accepts us if it can be reached. A store that is down is no reason not to
    /// start, but a wrong password would never mend itself. An error never quotes the URL, which may have a password.
    pub fn check(url: &str) -> Result<Self, String> {
        let bad_url = |_| "it must be a URL such as redis://:PASSWORD@HOST:6379/0, or rediss:// for TLS".to_owned();
        let address = Self(Client::open(url).map_err(bad_url)?);
        match address.connect().and_then(|mut connection| redis::cmd("PING").exec(&mut connection)) {
            Err(error) if is_refusal(&error) => Err(format!("the store refuses this server: {error}")),
            _ => Ok(address),
        }
    }

    fn connect(&self) -> RedisResult<Connection> {
        let connection = self.0.get_connection_with_timeout(TIMEOUT)?;
        connection.set_read_timeout(Some(TIMEOUT))?;
        connection.set_write_timeout(Some(TIMEOUT))?;
        Ok(connection)
    }
}

fn is_refusal(error: &RedisError) -> bool {
    error.kind() == ErrorKind::AuthenticationFailed || matches!(error.code(), Some("NOAUTH" | "WRONGPASS" | "NOPERM"))
}

/// Returns the name of one of a tenant's keys. The braces put all of them into one slot of a cluster.
pub fn key(tenant: &str, name: &str) -> String {
    format!("verirow:{{{tenant}}}:{name}")
}

pub struct Store {
    address: StoreAddress,
    idle: Mutex<Vec<Connection>>,
    is_down: AtomicBool,
    down_gauge: Gauge,
}

impl Store {
    pub fn new(address: StoreAddress, down_gauge: Gauge) -> Self {
        Self { address, idle: Mutex::default(), is_down: AtomicBool::new(false), down_gauge }
    }

    pub fn call<T>(&self, call: impl FnOnce(&mut Connection) -> RedisResult<T>) -> RedisResult<T> {
        let idle = self.idle.lock().pop();
        let mut connection = idle.map_or_else(|| self.address.connect(), Ok)?;
        // After a failure the store may have restarted, which would have closed the other connections too.
        let result = call(&mut connection).inspect_err(|_| self.idle.lock().clear())?;
        let mut idle = self.idle.lock();
        if idle.len() < MAX_IDLE_CONNECTIONS {
            idle.push(connection);
        }
        Ok(result)
    }

    /// Returns true if the last exchange of limits failed. Requests then don't wait for the store to time out.
    pub fn is_down(&self) -> bool {
        self.is_down.load(Ordering::Relaxed)
    }

    pub fn note_exchange(&self, error: Option<&RedisError>) {
        let was_down = self.is_down.swap(error.is_some(), Ordering::Relaxed);
        self.down_gauge.set(u8::from(error.is_some()));
        match error {
            Some(error) if !was_down => {
                tracing::warn!("the shared state is down, so limits are counted locally: {error}")
            }
            None if was_down => tracing::info!("the shared state is back"),
            _ => {}
        }
    }
}
