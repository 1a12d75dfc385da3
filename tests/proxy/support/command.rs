//! The binary as a client of a running seawall.

use tokio::process::Command;

use super::*;

impl Seawall {
    /// What `/api/report` has on the upstream `api`.
    pub async fn report(&self) -> Value {
        let report = self.admin_call("GET", "/api/report").await.json();
        report["upstreams"]
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["name"] == "api")
            .unwrap()
            .clone()
    }

    /// What a command such as `breaker open api` printed, or its error.
    pub async fn command(&self, line: &str) -> Result<String, String> {
        self.command_with(line, []).await
    }

    pub async fn command_with<const N: usize>(
        &self,
        line: &str,
        env: [(&str, &str); N],
    ) -> Result<String, String> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_seawall"));
        command.args(line.split(' ')).env_clear().envs(env);
        command.env("SEAWALL_ADMIN", format!("http://{}", self.admin));
        let output = soon("the command", command.output()).await.unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }
}
