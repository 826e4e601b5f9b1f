#[cfg(target_os = "linux")]
mod cgroup;
mod environment;
mod values;

use super::Settings;

/// The settings that one variable gives, or its complaint. A complaint must change nothing.
fn read(name: &str, value: impl AsRef<[u8]>) -> Result<Settings, String> {
    let mut settings = Settings::DEFAULT;
    match settings.apply(name.as_bytes(), value.as_ref()) {
        Ok(()) => Ok(settings),
        Err(complaint) => {
            assert_eq!(settings, Settings::DEFAULT);
            Err(complaint.to_string())
        }
    }
}
