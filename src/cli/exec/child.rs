//! The app as a child process. It shares seawall's terminal and process group, so job control and
//! Ctrl-C reach it directly; signals that are sent to seawall alone are passed on.

use std::{
    io,
    process::{Command, ExitCode},
};

use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, kill_process, wait};
use signal_hook::{
    consts::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH},
    iterator::{SignalsInfo, exfiltrator::WithOrigin},
    low_level::{emulate_default_handler, siginfo::Origin},
};

const PASSED_ON: [i32; 8] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH];
/// A terminal sends these to its whole foreground group.
const FROM_TERMINAL: [i32; 3] = [SIGINT, SIGQUIT, SIGWINCH];
const ASK_TO_END: [i32; 3] = [SIGHUP, SIGINT, SIGTERM];
/// What a shell adds to the number of a fatal signal.
const SIGNALLED: i32 = 128;

pub struct Child {
    pid: Pid,
    signals: SignalsInfo<WithOrigin>,
}

impl Child {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        // A handler would undo `nohup` for the child, so those come after it has started.
        let ignored = ignored_signals();
        let (later, first): (Vec<_>, Vec<_>) =
            PASSED_ON.into_iter().partition(|signal| ignored >> (signal - 1) & 1 == 1);
        let signals = SignalsInfo::new(first.into_iter().chain([SIGCHLD]))?;
        let pid = Pid::from_child(&command.spawn()?);
        later.into_iter().try_for_each(|signal| signals.add_signal(signal))?;
        Ok(Self { pid, signals })
    }

    /// Blocks until it ends. One thread both signals and reaps, so no signal meets a reused pid.
    pub fn wait(&mut self) -> io::Result<WaitStatus> {
        loop {
            for origin in self.signals.wait() {
                if let Some(signal) = to_pass_on(&origin, self.pid) {
                    // It may have changed to another user.
                    let _ = kill_process(self.pid, signal);
                }
            }
            // Any child: as a container's first process, seawall inherits the orphans.
            while let Some((pid, status)) = wait(WaitOptions::NOHANG)? {
                if pid == self.pid {
                    return Ok(status);
                }
            }
        }
    }

    /// Blocks until seawall is interrupted.
    pub fn interrupted(mut self) {
        self.signals.forever().find(|origin| origin.signal == SIGINT);
    }
}

/// `None` for a signal that the child has had already, since many apps take a second Ctrl-C for an
/// order to skip their clean-up.
fn to_pass_on(origin: &Origin, child: Pid) -> Option<Signal> {
    let has_had = match &origin.process {
        Some(sender) => sender.pid == child.as_raw_pid(),
        None => FROM_TERMINAL.contains(&origin.signal),
    };
    Signal::from_named_raw(origin.signal).filter(|_| !has_had && origin.signal != SIGCHLD)
}

/// A mask with bit 0 for signal 1. Only Linux gives it without `unsafe`.
fn ignored_signals() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0)
}

/// Ends as the child did. A shell stops a script only if Ctrl-C has killed its command.
pub fn end_like(status: WaitStatus) -> ExitCode {
    let signal = status.terminating_signal();
    // A container's first process cannot be killed from within.
    if let Some(signal) = signal.filter(|it| ASK_TO_END.contains(it) && std::process::id() != 1) {
        let _ = emulate_default_handler(signal);
    }
    let code = status.exit_status().or(signal.map(|signal| SIGNALLED + signal));
    code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from)
}
