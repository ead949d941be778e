//! Stacks that frame pointers give, and the advice on those that are not whole.

use serde_json::json;

use super::CLOCK;
use crate::support::recording::with_perf;
use crate::support::skip;

/// `leaf` keeps no frame. `middle` keeps one, unless it is built with `-DBARE`.
const FRAMELESS: &str = r#"
    #include <time.h>
    #define APART __attribute__((noinline))
    #define FRAMELESS __attribute__((optimize("omit-frame-pointer")))
    volatile long sink;
    APART FRAMELESS void leaf(void) { for (int i = 0; i < 100000; i++) sink++; }
    APART void framed(void) { leaf(); for (int i = 0; i < 100000; i++) sink++; }
    #ifdef BARE
    FRAMELESS
    #endif
    APART void middle(void) { framed(); sink++; }
    APART void top(void) { middle(); sink++; }
    int main() { while (clock() < CLOCKS_PER_SEC / 8) top(); }"#;

#[test]
fn the_caller_of_a_frameless_leaf_is_recovered_or_the_stack_is_not_called_complete() {
    let Some(sandbox) = with_perf() else { return };
    sandbox.write("app.c", FRAMELESS);
    sandbox.sh("cc -O1 -fno-omit-frame-pointer app.c -o app; cc -O1 -fno-omit-frame-pointer -DBARE app.c -o bare");
    let stack_in = |function: &str, samples: &str| {
        let stack = "stack[1:array_position(stack, 'main')::INT] || [stack_complete::TEXT]";
        sandbox.commonest(stack, &format!("{samples} WHERE symbol = '{function}'"))
    };
    let sampled = |program| format!("sampling('./{program}', {CLOCK}, call_graph => 'fp', save => 'x.data')");
    let whole = json!(["leaf", "framed", "middle", "top", "main", "true"]);
    assert_eq!(stack_in("leaf", &sampled("app")), whole);
    assert_eq!(stack_in("leaf", "'x.data'"), whole);
    if cfg!(target_arch = "x86_64") {
        assert_eq!(stack_in("framed", &sampled("bare")), json!(["framed", "middle", "main", "false"]));
        sandbox.record("-g", "./app");
        assert_eq!(stack_in("leaf", "'perf.data'"), json!(["leaf", "middle", "top", "main", "false"]));
        assert_eq!(stack_in("framed", "'perf.data'"), json!(["framed", "middle", "top", "main", "true"]));
        sandbox.run("FROM functions('perf.data')").says("lack a caller").says("call_graph => 'fp'");
    }
}

#[test]
fn a_larger_copy_is_advised_only_where_there_is_one() {
    let Some(sandbox) = with_perf() else { return };
    sandbox.sh("sed 's/deep(20)/deep(100)/' $FIXTURES/spin.c | cc -O1 -x c - -o deeper");
    let ran =
        sandbox.run(&format!("FROM functions(sampling('./deeper deep 0.05', {CLOCK}, call_graph => 'dwarf,65528'))"));
    assert!(!ran.says("deeper than the most that the kernel copies").stderr.contains("dwarf,65528"));
}

#[test]
fn a_system_call_is_not_named_as_one_of_a_32_bit_program() {
    let Some(sandbox) = with_perf() else { return };
    sandbox.write("app.c", "#include <unistd.h>\nint main() { for (int i = 0; i < 3000000; i++) getppid(); }");
    sandbox.sh("cc app.c -o app");
    let counts = sandbox.symbol_counts("sampling('./app', events => 'cpu-clock') WHERE symbol LIKE '%sys_getppid'");
    if counts.is_empty() {
        return skip("this user may not sample or name the kernel");
    }
    assert!(counts.keys().all(|name| !name.starts_with("__ia32_")), "{counts:?}");
}
