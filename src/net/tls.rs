//! Builds rustls configurations from settings, and puts TLS failures in an operator's words.
//!
//! The chain is always verified. Only the check of the name can be turned off.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms, aws_lc_rs};
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{
    AlertDescription, CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore,
    ServerConfig, SignatureScheme,
};

use crate::config::{ClientTls, Identity, Pem, ServerTls};

/// Why TLS settings cannot be used. No message quotes a file, which could hold a key.
#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("{} holds no usable certificate in PEM form", .0.display())]
    Certificate(PathBuf),
    #[error("{} holds no unencrypted private key in PEM form", .0.display())]
    Key(PathBuf),
    #[error("the key {} does not fit the certificate {}: {cause}", key.display(), cert.display())]
    Pair {
        cert: PathBuf,
        key: PathBuf,
        cause: Error,
    },
    #[error("this system has no root certificates; set ca")]
    NoRoots,
    #[error("server_name {0:?} is neither a host name nor an IP address")]
    Name(String),
    #[error("cannot set up TLS: {0}")]
    Provider(#[from] Error),
}

pub(super) fn server(settings: &ServerTls) -> Result<ServerConfig, TlsError> {
    let verifier = match &settings.client_ca {
        Some(ca) => WebPkiClientVerifier::builder_with_provider(roots(ca)?.into(), provider())
            .build()
            .map_err(|_| TlsError::Certificate(ca.path.clone()))?,
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let builder = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier);
    with_identity(&settings.identity, |chain, key| {
        builder.with_single_cert(chain, key)
    })
}

pub(super) fn client(settings: &ClientTls) -> Result<ClientConfig, TlsError> {
    let roots = settings.ca.as_ref().map_or_else(system_roots, roots)?;
    let builder =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let builder = if settings.verify_name {
        builder.with_root_certificates(roots)
    } else {
        let algorithms = provider().signature_verification_algorithms;
        builder
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(AnyName { roots, algorithms }))
    };
    match &settings.identity {
        Some(identity) => with_identity(identity, |chain, key| {
            builder.with_client_auth_cert(chain, key)
        }),
        None => Ok(builder.with_no_client_auth()),
    }
}

/// When the first certificate in the file expires.
pub fn expiry(file: &Pem) -> Option<SystemTime> {
    let chain = certificates(file).ok()?;
    let leaf = ParsedCertificate::try_from(chain.first()?).ok()?;
    // rustls gives out the date only in the error for a certificate that has passed it.
    let never = UnixTime::since_unix_epoch(Duration::MAX);
    match verify_server_cert_signed_by_trust_anchor(&leaf, &RootCertStore::empty(), &[], never, &[])
    {
        Err(Error::InvalidCertificate(CertificateError::ExpiredContext { not_after, .. })) => {
            SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(not_after.as_secs()))
        }
        _ => None,
    }
}

pub(super) fn is_hangup(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}

pub fn explain(error: &io::Error) -> String {
    use AlertDescription as Alert;
    let advice = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(Error::InvalidCertificate(
            CertificateError::UnknownIssuer | CertificateError::BadSignature,
        )) => "the configured CA did not sign the peer's certificate",
        Some(Error::InvalidCertificate(
            CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
        )) => "the peer's certificate is for another name; see server_name",
        Some(Error::NoCertificatesPresented) => "the peer showed no client certificate",
        Some(Error::AlertReceived(Alert::CertificateRequired)) => {
            "the peer requires a client certificate"
        }
        Some(Error::AlertReceived(Alert::UnknownCA | Alert::DecryptError)) => {
            "the peer does not trust the CA of our certificate"
        }
        Some(Error::AlertReceived(Alert::BadCertificate | Alert::CertificateUnknown)) => {
            "the peer refused our certificate; check its names and dates"
        }
        Some(Error::InvalidMessage(_)) => "the peer does not speak TLS",
        _ => return error.to_string(),
    };
    format!("{advice} ({error})")
}

fn provider() -> Arc<CryptoProvider> {
    let provider = aws_lc_rs::default_provider();
    // The first draw gathers entropy for up to 100 ms, which no handshake should wait for.
    // A handshake reports a generator that fails.
    let _ = provider.secure_random.fill(&mut [0]);
    Arc::new(provider)
}

fn with_identity<T>(
    Identity { cert, key }: &Identity,
    build: impl FnOnce(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) -> Result<T, Error>,
) -> Result<T, TlsError> {
    let chain = certificates(cert)?;
    let private = PrivateKeyDer::from_pem_slice(key.text.expose().as_bytes())
        .map_err(|_| TlsError::Key(key.path.clone()))?;
    build(chain, private).map_err(|cause| TlsError::Pair {
        cert: cert.path.clone(),
        key: key.path.clone(),
        cause,
    })
}

fn certificates(file: &Pem) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    CertificateDer::pem_slice_iter(file.text.expose().as_bytes())
        .collect::<Result<Vec<_>, pem::Error>>()
        .ok()
        .filter(|found| !found.is_empty())
        .ok_or_else(|| TlsError::Certificate(file.path.clone()))
}

fn roots(file: &Pem) -> Result<RootCertStore, TlsError> {
    store(certificates(file)?).ok_or_else(|| TlsError::Certificate(file.path.clone()))
}

fn system_roots() -> Result<RootCertStore, TlsError> {
    store(rustls_native_certs::load_native_certs().certs).ok_or(TlsError::NoRoots)
}

fn store(certificates: Vec<CertificateDer<'static>>) -> Option<RootCertStore> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(certificates);
    (!store.is_empty()).then_some(store)
}

/// Accepts any certificate that the CA signed, as Redis and Sentinel do among themselves.
#[derive(Debug)]
struct AnyName {
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let certificate = ParsedCertificate::try_from(end_entity)?;
        let (roots, all) = (&self.roots, self.algorithms.all);
        verify_server_cert_signed_by_trust_anchor(&certificate, roots, intermediates, now, all)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, cert, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, cert, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
