//! Runs each case in a child process, and judges how it ended.

use libtest_mimic::{Arguments, Trial};
use std::io::{self, Read};
use std::process::{Command, ExitCode, ExitStatus, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, thread};
use tempfile::TempDir;

/// Tells a child which case to run.
const CASE_VARIABLE: &str = "HOST_TEST_CASE";
/// A command, such as an emulator, through which children are started.
const RUNNER_VARIABLE: &str = "HOST_TEST_RUNNER";
/// A case that is silent for this long has hung.
const HANG: Duration = Duration::from_secs(150);

pub struct Case {
    name: String,
    body: Box<dyn Fn() + Send>,
    variables: Vec<(&'static str, &'static str)>,
    judge: fn(&Outcome),
    is_skipped: bool,
}

pub struct Outcome {
    pub status: ExitStatus,
    /// Both stdout and stderr.
    pub output: String,
    /// The child's working directory, which started empty.
    pub folder: TempDir,
}

impl Outcome {
    pub fn assert_success(&self) {
        assert!(self.status.success(), "the case failed");
    }

    #[track_caller]
    pub fn assert_says(&self, words: &[&str]) {
        words.iter().for_each(|word| assert!(self.output.contains(word), "it lacks {word:?}"));
    }

    pub fn assert_abort(&self) {
        assert!(!self.status.success() && self.status.code() != Some(101), "it did not abort");
    }
}

/// A case that is named after its function, and passes if that returns.
pub fn case(body: impl Fn() + Send + 'static) -> Case {
    let (_crate, name) = std::any::type_name_of_val(&body).split_once("::").unwrap();
    Case {
        name: name.to_owned(),
        body: Box::new(body),
        variables: Vec::new(),
        judge: Outcome::assert_success,
        is_skipped: false,
    }
}

impl Case {
    pub fn env(mut self, name: &'static str, value: &'static str) -> Self {
        self.name += &format!(" {name}={}", value.escape_debug());
        self.variables.push((name, value));
        self
    }

    pub fn judged(self, judge: fn(&Outcome)) -> Self {
        Self { judge, ..self }
    }

    pub fn only_if(self, condition: bool) -> Self {
        Self { is_skipped: self.is_skipped || !condition, ..self }
    }

    /// For what only the heap's own backend does, and a pass-through does not.
    pub fn pooled(self) -> Self {
        self.only_if(crate::HEAP.granted_size(std::alloc::Layout::new::<u8>()) != 1)
    }

    /// For what an emulator or a sanitizer distorts, such as resident memory.
    pub fn native(self) -> Self {
        self.only_if(env::var_os(RUNNER_VARIABLE).is_none())
    }

    fn run_in_child(&self) -> io::Result<Outcome> {
        let (mut reader, writer) = io::pipe()?;
        let folder = tempfile::tempdir()?;
        let mut child = this_program()?
            .current_dir(&folder)
            .env(CASE_VARIABLE, &self.name)
            .envs(self.variables.iter().copied())
            .stdin(Stdio::null())
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .spawn()?;
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = reader.read(&mut buffer) {
                let _ = sender.send(buffer[..count].to_vec());
            }
        });
        let mut output = Vec::new();
        loop {
            match receiver.recv_timeout(HANG) {
                Ok(bytes) => output.extend(bytes),
                Err(RecvTimeoutError::Disconnected) => break,
                Err(RecvTimeoutError::Timeout) => {
                    output.extend(b"\nthe case hung, and was killed");
                    break child.kill()?;
                }
            }
        }
        let output = String::from_utf8_lossy(&output).into_owned();
        Ok(Outcome { status: child.wait()?, output, folder })
    }

    fn into_trial(self) -> Trial {
        let is_skipped = self.is_skipped;
        let trial = Trial::test(self.name.clone(), move || {
            let outcome = self.run_in_child()?;
            std::panic::catch_unwind(|| (self.judge)(&outcome))
                .map_err(|_| format!("{}\n{}", outcome.status, outcome.output).into())
        });
        trial.with_ignored_flag(is_skipped)
    }
}

/// The one place where a process is started. It inherits no setting of the heap.
fn this_program() -> io::Result<Command> {
    let runner = env::var(RUNNER_VARIABLE).unwrap_or_default();
    let program = env::current_exe()?;
    let mut words = runner.split_whitespace().map(Into::into).chain([program.into_os_string()]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words).env("RUST_BACKTRACE", "0");
    for (name, _) in env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"MILLPOND_") {
            command.env_remove(name);
        }
    }
    Ok(command)
}

/// The case that this process runs. It can be asked before `main`, and takes no memory.
#[cfg(target_os = "linux")]
pub fn current_case() -> &'static str {
    // SAFETY: the result is null or a C string, and no test changes the environment.
    let name = unsafe {
        let name = libc::getenv(c"HOST_TEST_CASE".as_ptr());
        if name.is_null() { c"" } else { std::ffi::CStr::from_ptr(name) }
    };
    name.to_str().unwrap()
}

/// Waits for something that has to happen. The harness ends a wait that hangs.
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        thread::sleep(Duration::from_millis(2));
    }
}

/// Gives the process a second thread for good. A thread allocates as it starts, so this waits.
pub fn add_idle_thread() {
    let (started, has_started) = mpsc::channel();
    thread::spawn(move || {
        started.send(()).unwrap();
        loop {
            thread::park();
        }
    });
    has_started.recv().unwrap();
}

pub fn run(mut cases: impl Iterator<Item = Case>) -> ExitCode {
    let Ok(name) = env::var(CASE_VARIABLE) else {
        let trials = cases.map(Case::into_trial).collect();
        return libtest_mimic::run(&Arguments::from_args(), trials).exit_code();
    };
    let case = cases.find(|case| case.name == name).expect("no case has that name");
    drop(cases);
    (case.body)();
    ExitCode::SUCCESS
}
