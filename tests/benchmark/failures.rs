//! A target that fails gives an error that says how.

use super::with_targets;

#[test]
fn each_failure_is_named() {
    let sandbox = with_targets();
    sandbox.sh("echo '#!/bin/sh' > script; head -c 200 t > cut; echo 'void f(void); int main() { f(); }' > needs.c
                echo 'void f(void) {}' | cc -shared -x c - -o libgone.so; cc needs.c -L. -lgone -o needs; rm libgone.so");
    for (target, parts) in [
        ("'t:crashes'", &["SIGSEGV", "crashes+0x0 (t:0x", "accessing 0x8"][..]),
        ("'t:exits'", &["exited with status 3"]),
        ("'t:traps'", &["SIGTRAP", "traps+"]),
        ("'t:hangs', timeout => '100ms'", &["timed out after 100ms", "hangs+"]),
        ("'t:crashs'", &["Nearest names: crashes"]),
        ("'t:forty_begn..forty_end'", &["forty_begin"]),
        ("'missing:f'", &["the file missing does not exist"]),
        ("'t'", &["names no function"]),
        ("'script:f'", &["script"]),
        ("'cut:f'", &["damaged"]),
        ("'needs:main'", &["while starting", "status 127"]),
        ("'imull rax'", &["cannot assemble"]),
        ("'mov rax, rbz'", &["does not define"]),
        ("'div rcx'", &["SIGFPE", "div rcx", "data => {rdx"]),
        ("'ud2'", &["SIGILL"]),
        ("'nop', events => 'cycels'", &["nearest names: cycles"]),
        ("'nop', mode => 'fast'", &["'latency', 'throughput'"]),
        ("'nop', samples => 0", &["from 1 to"]),
    ] {
        sandbox.fails(&format!("FROM benchmark({target})"), parts);
    }
    assert_eq!(sandbox.sh("ls"), "cut\nneeds\nneeds.c\nscript\nt\n");
}
