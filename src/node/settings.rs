//! Where the config comes from, which text is in effect, and the copy that outlasts a broken file.

use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::NodeError;
use super::status::ConfigStatus;
use crate::config::{Config, Loaded, Overrides, keys};
use crate::stats::wall_clock_ms;

/// In the first data directory that is in use, unless a fallback is named.
pub const LAST_APPLIED: &str = "last-applied.toml";

/// What `weirlog serve` was told.
#[derive(Clone, Default)]
pub struct Source {
    pub file: Option<PathBuf>,
    pub overrides: Overrides,
    /// Where to keep the last file that applied, to start on if the file is bad.
    pub fallback: Option<PathBuf>,
    /// Where to note which mount the data directory is on.
    pub mount_note: Option<PathBuf>,
}

#[derive(Clone)]
pub struct Settings {
    pub source: Source,
    /// The file as it was accepted. Keys that need a restart may differ from the running config.
    pub applied: Loaded,
    pub applied_ms: i64,
    pub error: Option<String>,
    pub needs_restart: Vec<String>,
    /// What a start may still fall back on.
    spare: Option<Loaded>,
}

impl Source {
    pub fn read(&self) -> Result<Loaded, String> {
        Config::read(self.file.as_deref(), &self.overrides).map_err(|error| error.to_string())
    }

    fn read_after(&self, earlier: Option<&Loaded>) -> Result<Loaded, String> {
        let fresh = self.read()?;
        if let Some(earlier) = earlier {
            fresh.may_follow(earlier)?;
            // A power cut during a save leaves such a file.
            fresh.check_whole(earlier)?;
        }
        Ok(fresh)
    }

    /// As if it were the config file, so that relative paths mean what they did.
    fn read_copy(&self, copy: &Path) -> Option<Loaded> {
        let text = std::fs::read_to_string(copy).ok()?;
        let config =
            Config::parse(self.file.as_deref().unwrap_or(copy), &text, &self.overrides).ok()?;
        Some(Loaded { text, config })
    }
}

impl Settings {
    pub fn at_start(source: Source) -> Result<Settings, NodeError> {
        let mut spare = source.fallback.as_ref().and_then(|copy| source.read_copy(copy));
        let checked = source.read_after(spare.as_ref());
        let (applied, error) = match (spare.take_if(|_| checked.is_err()), checked) {
            (_, Ok(fresh)) => (fresh, None),
            (Some(earlier), Err(error)) => (earlier, Some(error)),
            (None, Err(error)) => return Err(NodeError::Config(error)),
        };
        Ok(Settings {
            source,
            applied,
            applied_ms: wall_clock_ms(),
            error,
            needs_restart: Vec::new(),
            spare,
        })
    }

    /// While the start waits, the file may be mended to name a disk. It blocks.
    pub fn read_again(&mut self) {
        let earlier = self.spare.as_ref().unwrap_or(&self.applied);
        if let Ok(fresh) = self.source.read_after(Some(earlier)) {
            (self.applied, self.error) = (fresh, None);
        }
    }

    /// Without a fallback, checks the file against the copy in the first of `dirs` that has one.
    pub fn check_succession(&self, dirs: &[PathBuf]) -> Result<(), NodeError> {
        let mut dirs = dirs.iter().filter(|_| self.source.fallback.is_none());
        let Some(mut earlier) = dirs.find_map(|dir| self.source.read_copy(&dir.join(LAST_APPLIED)))
        else {
            return Ok(());
        };
        // The copy was found in this directory, wherever that used to be.
        earlier.config.storage.dirs = self.applied.config.storage.dirs.clone();
        self.applied.may_follow(&earlier).map_err(NodeError::Config)
    }

    /// For a file that reads well but cannot be put into effect. Data is never sought elsewhere.
    pub fn fall_back(&mut self, error: NodeError) -> Result<(), NodeError> {
        let places = |loaded: &Loaded| {
            (loaded.config.storage.dirs.clone(), loaded.config.storage.witness.clone())
        };
        let Some(spare) = self.spare.take().filter(|spare| places(spare) == places(&self.applied))
        else {
            return Err(error);
        };
        (self.applied, self.error) = (spare, Some(error.to_string()));
        Ok(())
    }

    /// Returns the blocking work that stores the applied text.
    pub fn saver(&self, home: &Path) -> impl FnOnce() -> io::Result<()> + Send + use<> {
        let path = self.source.fallback.clone().unwrap_or_else(|| home.join(LAST_APPLIED));
        let text = self.applied.text.clone();
        move || replace_file(&path, &text)
    }

    pub fn status(&self) -> ConfigStatus {
        ConfigStatus {
            file: self.source.file.as_ref().map(|path| path.display().to_string()),
            profile: keys::find("profile").value(&self.applied.config).replace('"', ""),
            applied_ms: self.applied_ms,
            error: self.error.clone(),
            needs_restart: self.needs_restart.clone(),
        }
    }
}

/// Makes `text` the durable content of a file, whole or not at all.
pub fn replace_file(path: &Path, text: &str) -> io::Result<()> {
    if std::fs::read_to_string(path).unwrap_or_default() == text {
        return Ok(());
    }
    let (path, draft) = (std::path::absolute(path)?, path.with_extension("draft"));
    let mut file = std::fs::File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(&draft)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()?;
    std::fs::rename(&draft, &path)?;
    std::fs::File::open(path.parent().unwrap_or(&path))?.sync_all()
}
