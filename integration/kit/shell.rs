//! Tests run shell scripts on their nodes. A QEMU guest takes them on a port that only the lab's hub can reach.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::path::Path;
use std::time::Duration;

use crate::lab::within;
use crate::rootfs::{add_unit, put};

pub const NIC: [&str; 2] = ["-nic", "user,model=virtio-net-pci,hostfwd=tcp:127.0.0.1:2323-:2323"];
/// The guest's side runs the script that a connection sends, and ends its answer with the exit status.
const SERVER: &str = "script=$(cat)\nbash -ec \"$script\" 2>&1 </dev/null\necho \"[$?]\"\n";

/// A node that tests can run scripts on, such as a container or a guest, implements this trait.
pub trait Shell {
    /// Runs a bash script that stops at its first error. Returns its trimmed output, or on failure all that it printed.
    fn try_run(&self, script: &str) -> Result<String, String>;

    /// Runs a script that must succeed.
    #[track_caller]
    fn run(&self, script: &str) -> String {
        match self.try_run(script) {
            Ok(output) => output,
            Err(output) => panic!("{script}: {output}"),
        }
    }
}

pub fn install(root: &Path) {
    put(&root.join("etc/test-shell"), SERVER, 0o644);
    let socket =
        "[Unit]\nConditionVirtualization=!container\n[Socket]\nListenStream=0.0.0.0:2323\nAccept=yes";
    add_unit(root, "shell.socket", socket, Some("sockets.target"));
    add_unit(root, "shell@.service", "[Service]\nStandardInput=socket\nExecStart=bash /etc/test-shell", None);
}

fn ask(hub: &File, script: &str) -> io::Result<String> {
    let mut stream = within(hub, || TcpStream::connect("127.0.0.1:2323"))?;
    stream.set_read_timeout(Some(Duration::from_mins(2)))?;
    stream.write_all(script.as_bytes())?;
    stream.shutdown(Shutdown::Write)?;
    let mut output = String::new();
    stream.read_to_string(&mut output).map(|_| output)
}

/// Implements [`Shell::try_run`] for the guest whose QEMU runs in `hub`.
pub fn run(hub: &File, script: &str) -> Result<String, String> {
    let output = ask(hub, script).map_err(|error| error.to_string())?;
    output.strip_suffix("[0]\n").map(|printed| printed.trim().into()).ok_or(output)
}
