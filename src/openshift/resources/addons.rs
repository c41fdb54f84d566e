//! This module declares the objects of OLM, and of the optional operators whose state an upgrade carries over.

use super::fields::fields;
use super::meta::{ConditionsStatus, Metadata, PhaseStatus, Reference, resources};

resources! {
    "/apis/operators.coreos.com/v1alpha1":
    CatalogSource = "catalogsources",
    ClusterServiceVersion = "clusterserviceversions",
}
resources!("/apis/cert-manager.io/v1": Certificate = "certificates");
resources!("/apis/local.storage.openshift.io/v1": LocalVolume = "localvolumes");
resources!("/apis/lvm.topolvm.io/v1alpha1": LvmCluster = "lvmclusters");
resources!("/apis/operator.open-cluster-management.io/v1": Klusterlet = "klusterlets");
resources!("/apis/oadp.openshift.io/v1alpha1": DataProtectionApplication = "dataprotectionapplications");
resources! {
    "/apis/velero.io/v1":
    Backup = "backups",
    BackupStorageLocation = "backupstoragelocations",
    DeleteBackupRequest = "deletebackuprequests",
    Restore = "restores",
}

fields! {
    struct CatalogSource { metadata: Metadata, spec: ImageField }
    struct ClusterServiceVersion { metadata: Metadata, spec: OperatorSpec, status: PhaseStatus }
    struct OperatorSpec { version: String, related_images: Vec<ImageField> }
    struct ImageField { image: String }
    struct Klusterlet { metadata: Metadata }
    struct LvmCluster { metadata: Metadata }

    struct Certificate { metadata: Metadata, spec: CertificateSpec }
    struct CertificateSpec { secret_name: String }

    struct LocalVolume { metadata: Metadata, spec: LocalVolumeSpec }
    struct LocalVolumeSpec { storage_class_devices: Vec<StorageClassDevices> }
    struct StorageClassDevices { storage_class_name: Option<String> }

    struct DataProtectionApplication { metadata: Metadata, spec: DataProtectionSpec, status: ConditionsStatus }
    struct DataProtectionSpec { backup_locations: Vec<BackupLocation> }
    struct BackupLocation { velero: VeleroLocation }
    struct VeleroLocation { credential: Reference }

    struct Backup { metadata: Metadata, status: VeleroStatus }
    struct Restore { metadata: Metadata, status: VeleroStatus }
    struct VeleroStatus { phase: String, validation_errors: Vec<String>, failure_reason: Option<String> }
    struct BackupStorageLocation { metadata: Metadata, status: PhaseStatus }
    struct DeleteBackupRequest { metadata: Metadata }
}
