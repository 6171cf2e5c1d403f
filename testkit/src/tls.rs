//! A throwaway certificate authority.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use tempfile::TempDir;

use crate::scratch_dir;

/// Its files, and those that it issues, last until it is dropped.
pub struct Ca {
    issuer: CertifiedIssuer<'static, KeyPair>,
    dir: TempDir,
}

/// PEM files of a certificate, good for servers and for clients, and of its key.
#[derive(Clone, Debug)]
pub struct Identity {
    pub cert: PathBuf,
    pub key: PathBuf,
}

impl Ca {
    pub fn generate() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
            .distinguished_name
            .push(DnType::CommonName, format!("test CA {}", fastrand::u64(..)));
        let issuer = CertifiedIssuer::self_signed(params, new_key()).expect("cannot sign");
        let ca = Self {
            issuer,
            dir: scratch_dir(),
        };
        fs::write(ca.cert(), ca.issuer.pem()).expect("cannot write a certificate");
        ca
    }

    /// The PEM file that peers trust.
    pub fn cert(&self) -> PathBuf {
        self.dir.path().join("ca.pem")
    }

    /// A certificate for these host names and IP addresses.
    pub fn issue(&self, names: &[&str]) -> Identity {
        let names: Vec<_> = names.iter().map(ToString::to_string).collect();
        let params = CertificateParams::new(names).expect("bad name");
        let key = new_key();
        let cert = params.signed_by(&key, &self.issuer).expect("cannot sign");
        let stem = self.dir.path().join(fastrand::u64(..).to_string());
        let identity = Identity {
            cert: stem.with_extension("pem"),
            key: stem.with_extension("key"),
        };
        fs::write(&identity.cert, cert.pem()).expect("cannot write a certificate");
        fs::write(&identity.key, key.serialize_pem()).expect("cannot write a key");
        identity
    }

    /// A certificate for `localhost`, `127.0.0.1` and `::1`.
    pub fn issue_local(&self) -> Identity {
        self.issue(&["localhost", "127.0.0.1", "::1"])
    }

    /// Settings for a client that trusts this CA alone, and presents `identity` if asked.
    pub fn client_config(&self, identity: Option<&Identity>) -> Arc<ClientConfig> {
        let mut roots = RootCertStore::empty();
        roots
            .add(self.issuer.der().clone())
            .expect("bad CA certificate");
        let builder = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .expect("no TLS version")
            .with_root_certificates(roots);
        Arc::new(match identity {
            None => builder.with_no_client_auth(),
            Some(identity) => {
                let cert = CertificateDer::from_pem_file(&identity.cert).expect("bad certificate");
                let key = PrivateKeyDer::from_pem_file(&identity.key).expect("bad key");
                builder
                    .with_client_auth_cert(vec![cert], key)
                    .expect("bad identity")
            }
        })
    }
}

fn new_key() -> KeyPair {
    KeyPair::generate().expect("cannot generate a key")
}
