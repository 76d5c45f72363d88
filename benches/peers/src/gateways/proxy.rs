//! The programs that stand between the client and the upstream.

use std::{
    fs,
    net::TcpListener,
    process::{Child, Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::Setup;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Nginx,
    Smg,
    ChatMode,
    TokenMode,
}

impl Kind {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Nginx => "nginx",
            Self::Smg => "SMG",
            Self::ChatMode => "truetoken, chat mode",
            Self::TokenMode => "truetoken, token mode",
        }
    }
}

pub(super) struct Proxy {
    pub(super) port: u16,
    process: Child,
    _folder: TempDir,
}

impl Proxy {
    /// Starts it with no log of requests.
    pub(super) fn start(kind: Kind, upstream_port: u16, setup: &Setup) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let port = free_port()?;
        let upstream = format!("http://127.0.0.1:{upstream_port}");
        let mut command;
        match kind {
            Kind::Nginx => {
                fs::write(folder.path().join("nginx.conf"), nginx_config(port, upstream_port))?;
                command = Command::new("nginx");
                command.arg("-p").arg(folder.path()).args(["-e", "stderr", "-c", "nginx.conf"]);
            }
            Kind::Smg => {
                command = Command::new(setup.environment.join("bin/smg"));
                command.args(["launch", "--worker-urls", &upstream, "--policy", "round_robin"]);
                command.args(["--log-level", "error"]);
                command.args(["--host", "127.0.0.1", "--port", &port.to_string()]);
                command.arg("--disable-tokenizer-autoload");
                command.args(["--prometheus-host", "127.0.0.1"]);
                command.args(["--prometheus-port", &free_port()?.to_string()]);
            }
            Kind::ChatMode | Kind::TokenMode => {
                command = Command::new(&setup.truetoken);
                command
                    .args(["serve", "--upstream", &upstream, "--port", &port.to_string()])
                    .env("RUST_LOG", "error");
                match kind {
                    Kind::TokenMode => command.args(["--mode", "tokens", "--model"]).arg(&setup.model),
                    _ => command.args(["--mode", "chat"]),
                };
            }
        }
        let process =
            command.stdout(Stdio::null()).spawn().with_context(|| format!("cannot start {}", kind.name()))?;
        Ok(Self { port, process, _folder: folder })
    }

    /// User and system time so far.
    pub(super) fn cpu(&self) -> Result<Duration> {
        const TICK: Duration = Duration::from_millis(10);
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.process.id()))?;
        // After the program's name, `utime` and `stime` are the 12th and 13th fields. See proc_pid_stat(5).
        let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
        Ok(TICK * fields.skip(11).take(2).map(str::parse::<u32>).sum::<Result<u32, _>>()?)
    }

    pub(super) fn peak_megabytes(&self) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id()))?;
        let kibibytes = status.split_whitespace().skip_while(|word| *word != "VmHWM:").nth(1);
        Ok(kibibytes.context("the process has ended")?.parse::<f64>()? * 1024.0 / 1e6)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

fn free_port() -> Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

/// One process, which passes each chunk on at once and keeps its connections to the upstream.
fn nginx_config(port: u16, upstream_port: u16) -> String {
    let folders =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|name| format!("{name}_temp_path {name};"));
    format!(
        "daemon off; master_process off; pid nginx.pid;
         events {{ worker_connections 1000; }}
         http {{
             access_log off; {}
             upstream model {{ server 127.0.0.1:{upstream_port}; keepalive 128; }}
             server {{
                 listen 127.0.0.1:{port};
                 location / {{
                     proxy_pass http://model; proxy_buffering off;
                     proxy_http_version 1.1; proxy_set_header Connection '';
                 }}
             }}
         }}",
        folders.concat()
    )
}
