//! The rigs' etcd and kube-apiserver each get their certificates from a throwaway certificate authority.

use std::fs;
use std::path::Path;

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};

pub struct Authority(Issuer<'static, KeyPair>);

impl Authority {
    /// Makes an authority, and writes its certificate to `ca.crt` in `dir`.
    pub fn create(dir: &Path, name: &str) -> Self {
        let (key, mut params) = (KeyPair::generate().unwrap(), CertificateParams::default());
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        fs::create_dir_all(dir).unwrap();
        fs::write(dir.join("ca.crt"), params.self_signed(&key).unwrap().pem()).unwrap();
        Self(Issuer::new(params, key))
    }

    /// Returns a certificate and its key in PEM. The certificate is valid for the address of the lab's hub.
    pub fn issue(&self, subject: &[(DnType, &str)]) -> [String; 2] {
        self.issue_for("192.0.2.254", subject)
    }

    pub fn issue_for(&self, host: &str, subject: &[(DnType, &str)]) -> [String; 2] {
        let (key, mut params) =
            (KeyPair::generate().unwrap(), CertificateParams::new([host.into()]).unwrap());
        for (field, value) in subject {
            params.distinguished_name.push(field.clone(), *value);
        }
        [params.signed_by(&key, &self.0).unwrap().pem(), key.serialize_pem()]
    }
}
