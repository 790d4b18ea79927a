//! How this program speaks TLS as a client.

use ureq::tls::{RootCerts, TlsConfig};

/// It trusts the system's certificates, so that a company's own proxy or mirror works.
pub fn client_config() -> TlsConfig {
    TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build()
}
