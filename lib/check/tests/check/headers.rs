//! Headers as people have them, and headers that must not pass.

use allfold_check::Check;
use allfold_check::Verdict::{Agree, Disagree, Unknown};

use crate::expect;
use crate::fixture::{Tree, header};

const MINOR: &str = "#define NCCL_MINOR 18\n";

fn checker(tree: &Tree) -> impl Fn(&[u8]) -> Check {
    let prefix = tree.install("nccl", [2, 18, 1]);
    move |source| Check::new().prefix(&prefix).header(tree.write("other/nccl.h", source))
}

#[test]
fn every_spelling_reads_as_the_clean_one() {
    let tree = Tree::new();
    let check = checker(&tree);
    let clean = header([2, 18, 1]);
    let minor = |text: &str| clean.replace(MINOR, &format!("{text}\n"));
    let spellings = [
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\r"),
        clean.replace(' ', "\t"),
        clean.replace('#', "  #  "),
        clean.trim_end().to_owned(),
        format!("\u{feff}{}", &clean[clean.find('#').unwrap()..]),
        clean.replace("21801", "NCCL_VERSION(NCCL_MAJOR, NCCL_MINOR, 1)"),
        clean.replace("#define NCCL_MAJOR 2\n", ""),
        minor("#define NCCL_MINOR 18 /* was\n 17 */"),
        minor("#define /* 17 */ NCCL_MINOR (18U) // 17"),
        minor("#define NCCL_MINOR \\ \r\n  0x12"),
        minor("#define NCCL_MINOR 18\n// #define NCCL_MINOR 17\n/*\n#define NCCL_MINOR 16\n*/"),
        minor("#define NCCL_MINOR 18\n// continued \\\n#define NCCL_MINOR 17"),
        minor("#if 0\n#define NCCL_MINOR 17\ndon't\n#else\n#define NCCL_MINOR 18\n#endif"),
        minor("#if 1\n#define NCCL_MINOR 18\n#elif X\n#define NCCL_MINOR 17\n#endif"),
        minor("#define NCCL_MINOR 17\n#undef NCCL_MINOR\n#define NCCL_MINOR 18"),
        minor("#define NCCL_MINOR 18\n#ifndef NCCL_MINOR\n#define NCCL_MINOR 17\n#endif"),
        minor("#define GLOB \"lib/*\"\n#define NCCL_MINOR 18\n#define NCCL_MINOR_OLD 17"),
    ];
    for spelling in spellings {
        let report = check(spelling.as_bytes()).report();
        assert_eq!(report.verdict, Agree, "{spelling}\n{report}");
        assert_eq!(report.header.unwrap().version.numbers(), Some((2, 18, 1)));
    }
    expect(check(&[b"/* \xa9 in Latin-1 */\n", clean.as_bytes()].concat()), Agree, &[]);
}

#[test]
fn a_header_that_does_not_settle_its_version_is_not_passed() {
    let tree = Tree::new();
    let check = checker(&tree);
    let clean = header([2, 18, 1]);
    let either = format!("#ifdef OLD\n#define NCCL_MINOR 17\n#else\n{MINOR}#endif\n");
    for (source, why) in [
        (String::new(), "is empty"),
        ("#include_next <nccl.h>\n".into(), "neither NCCL_MAJOR nor NCCL_VERSION_CODE"),
        (clean.replace(MINOR, ""), "not NCCL_MINOR"),
        (clean.replace(MINOR, &either), "both as `17` and as `18`"),
        (clean.replace(" 18", " ${nccl:Minor}"), "not a plain number"),
        (clean.replace(" 18", " NCCL_MINOR"), "not a plain number"),
        (clean.replace(" 18", " 99999999999999999999"), "not a plain number"),
        (format!("{clean}/* never closed"), "truncated"),
        (format!("{clean}ncclResult_t ncclSend(int"), "truncated"),
        (clean.replace("#endif", "\x1b[35m#endif"), "colour codes"),
        (format!("{clean}\0"), "not a text file"),
    ] {
        expect(check(source.as_bytes()), Unknown, &["other/nccl.h", why]);
    }
    expect(check(b"\xff\xfe#\0"), Unknown, &["UTF-16"]);
}

#[test]
fn no_truncation_passes() {
    let tree = Tree::new();
    let check = checker(&tree);
    let clean = header([2, 18, 1]);
    for length in 0..clean.trim_end().len() {
        expect(check(&clean.as_bytes()[..length]), Unknown, &[]);
    }
}

#[test]
fn the_code_must_be_that_of_the_version() {
    let tree = Tree::new();
    let source = header([2, 18, 1]).replace("21801", "2804");
    expect(checker(&tree)(source.as_bytes()), Disagree, &["21801", "2804 (NCCL 2.8.4)"]);
    expect(Check::new().prefix(tree.install("old", [2, 8, 4])), Agree, &["2.8.4"]);
}

#[test]
fn a_header_over_the_limit_is_refused_unread() {
    let tree = Tree::new();
    let check = checker(&tree)(b"");
    let file = std::fs::File::create(tree.path("other/nccl.h")).unwrap();
    for length in [(16 << 20) + 1, 1 << 36] {
        file.set_len(length).unwrap();
        expect(check.clone(), Unknown, &["16 MiB"]);
    }
}

#[test]
fn declared_functions_must_be_exported() {
    let tree = Tree::new();
    let check = checker(&tree);
    let with = |more: &str| check(format!("{}{more}\n", header([2, 18, 1])).as_bytes());
    expect(
        with("const char *\nncclGetLastError (void);"),
        Disagree,
        &["does not export: ncclGetLastError"],
    );
    expect(with("extern \"C\" { int ncclSend(void); }"), Disagree, &["does not export: ncclSend"]);
    for not_the_librarys in [
        "// int ncclSend(void);",
        "#define ncclSend() ncclRecv();",
        "#ifdef NCCL_EXPERIMENTAL\nint ncclSend(void);\n#endif",
        "static inline int ncclSend(void) { return ncclRecv(); }",
        "typedef ncclResult_t (*ncclHook)(void);",
        "struct hooks { ncclResult_t (*ncclSend)(void); };",
    ] {
        expect(with(not_the_librarys), Agree, &[]);
    }
}
