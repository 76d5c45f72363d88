//! What the command line takes from the environment, and what it gives a shell.

use std::process::Command;

use truetoken_testkit::{Gateway, Server, Upstream, eventually};

fn truetoken(words: &str, variables: &[(&str, &str)]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_truetoken"));
    command.args(words.split_whitespace()).env_clear().envs(variables.iter().copied());
    command.env("HF_HUB_OFFLINE", "1");
    command
}

/// The exit code, and all that was printed.
fn run(words: &str, variables: &[(&str, &str)]) -> (i32, String) {
    let output = truetoken(words, variables).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn variables_stand_in_for_the_flags_that_serve_is_not_given() {
    let upstream = Upstream::of(Server::Vllm).start();
    let variables = [
        ("TRUETOKEN_UPSTREAM", &*upstream.url()),
        ("TRUETOKEN_MODE", "chat"),
        ("TRUETOKEN_FAMILY", "qwen3"),
        ("TRUETOKEN_STREAM_ARGUMENTS", "1"),
        ("TRUETOKEN_MODEL", ""),
        ("TRUETOKEN_THREADS", ""),
    ];
    let gateway = Gateway::start(&mut truetoken("serve --family glm", &variables));
    eventually("it connects", || gateway.log().contains(r#"family="glm" mode="chat""#));
}

#[test]
fn a_usage_error_names_the_variables_behind_it() {
    for (words, name, value) in [
        ("serve", "TRUETOKEN_PORT", "http"),
        ("serve", "TRUETOKEN_MODE", "chat"),
        ("serve", "TRUETOKEN_REFERENCE_MARKERS", "perhaps"),
        ("serve", "TRUETOKEN_UPSTREAM", "http://me:secret@127.0.0.1"),
        ("serve --upstream 127.0.0.1", "TRUETOKEN_THREADS", "2"),
    ] {
        let (code, said) = run(words, &[("TRUETOKEN_PORT", "0"), ("TRUETOKEN_MODEL", "m"), (name, value)]);
        assert_eq!((code, said.matches("note: ").count()), (2, 1), "{said}");
        assert!(said.contains(&format!("note: {name} is set")) && !said.contains("secret"), "{said}");
    }
}

#[test]
fn the_port_variable_that_kubernetes_sets_is_passed_over() {
    let variables = [("TRUETOKEN_PORT", "tcp://192.0.2.1:8080")];
    let (code, said) = run("serve --upstream ftp://nowhere", &variables);
    assert!(code == 2 && said.contains("invalid --upstream"), "{said}");
}

#[test]
fn help_names_variables_but_never_shows_their_values() {
    let names =
        ["TRUETOKEN_UPSTREAM", "TRUETOKEN_UPSTREAM_KEY", "TRUETOKEN_API_KEY", "TRUETOKEN_STALL_TIMEOUT"];
    let (code, help) = run("serve --help", &names.map(|name| (name, "secret")));
    assert!(code == 0 && names.iter().all(|name| help.contains(name)) && !help.contains("secret"), "{help}");
}

#[test]
fn other_commands_do_not_read_the_gateways_variables() {
    let variables = [("TRUETOKEN_UPSTREAM", "ftp://nowhere"), ("TRUETOKEN_THREADS", "many")];
    let (code, said) = run("generate ./absent.jsonl --out run", &variables);
    assert!(code == 1 && said.contains("only `serve` reads TRUETOKEN_UPSTREAM"), "{said}");
    for command in ["generate", "probe", "drafter extract", "drafter train", "drafter eval"] {
        assert!(!run(&format!("{command} --help"), &[]).1.contains("[env:"), "{command}");
    }
}

#[test]
fn bash_completes_flags_and_their_values() {
    let (_, script) = run("completions bash", &[]);
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("script"), script).unwrap();
    for (previous, partial, completed) in
        [("serve", "--drai", "--drain-timeout"), ("--log-format", "j", "json")]
    {
        let ask = format!(
            "source ./script; COMP_WORDS=(truetoken serve {previous} {partial}); COMP_CWORD=3
             _truetoken truetoken {partial} {previous}; echo ${{COMPREPLY[*]}}"
        );
        let output = Command::new("bash").args(["-c", &ask]).current_dir(&folder).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout).trim(), completed);
    }
}

#[test]
#[cfg(not(feature = "trainer"))]
fn a_build_without_the_trainer_says_how_to_get_it() {
    for words in ["drafter", "drafter --help", "drafter train run --model m --out drafter"] {
        let (code, said) = run(words, &[]);
        assert!(code == 1 && said.contains("--features trainer"), "{said}");
    }
}
