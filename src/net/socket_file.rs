//! The file behind a Unix listener: made with its mode before anyone can connect, and removed
//! only while it is still ours.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use socket2::{Domain, SockAddr, Socket, Type};

use super::listen::{BACKLOG, ListenOptions};

#[derive(Debug)]
pub(super) struct SocketFile {
    path: PathBuf,
    inode: u64,
}

impl SocketFile {
    pub fn listen(path: &Path, options: ListenOptions) -> io::Result<(Socket, Self)> {
        let in_use = is_served(path)?;
        if in_use && !options.takeover {
            return Err(ErrorKind::AddrInUse.into());
        }
        // A rename replaces a socket that is in use with no moment in which the path is missing.
        let first = match in_use {
            true => path.with_file_name(format!(".{:06x}", fastrand::u32(..1 << 24))),
            false => path.to_owned(),
        };
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        socket.bind(&SockAddr::unix(&first)?)?;
        let mut file = Self {
            inode: fs::metadata(&first)?.ino(),
            path: first,
        };
        file.set_mode(options.socket_mode)?;
        socket.listen(BACKLOG)?;
        fs::rename(&file.path, path)?;
        file.path = path.to_owned();
        Ok((socket, file))
    }

    pub fn set_mode(&self, mode: u32) -> io::Result<()> {
        match self.is_ours() {
            true => fs::set_permissions(&self.path, Permissions::from_mode(mode)),
            false => Ok(()),
        }
    }

    fn is_ours(&self) -> bool {
        fs::symlink_metadata(&self.path).is_ok_and(|file| file.ino() == self.inode)
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.is_ours() {
            // The next start removes a file that is left behind.
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Whether a process listens at `path`. Removes a socket that a dead one left, and nothing else.
fn is_served(path: &Path) -> io::Result<bool> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
        Err(error) => return Err(error),
        Ok(file) if file.file_type().is_socket() => {}
        Ok(_) => return Err(io::Error::other("a file that is not a socket is there")),
    }
    let probe = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    probe.set_nonblocking(true)?;
    match probe.connect(&SockAddr::unix(path)?) {
        Err(e) if e.kind() == ErrorKind::ConnectionRefused => fs::remove_file(path).map(|()| false),
        Err(e) if e.kind() != ErrorKind::WouldBlock => Err(e),
        _ => Ok(true),
    }
}
