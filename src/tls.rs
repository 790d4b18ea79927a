//! The TLS settings for outgoing connections.

use ureq::tls::{RootCerts, TlsConfig};

/// Returns a configuration that trusts the system's certificates, so that a company's own proxy or mirror works.
pub fn client_config() -> TlsConfig {
    TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build()
}
