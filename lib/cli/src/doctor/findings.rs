//! The doctor's report. Each topic is given once, as lines and as JSON, so that neither form lacks one.

use std::fmt::{self, Display};

use serde_json::{Map, Value, json};

const ERROR: &str = "error";

#[derive(Default)]
pub(super) struct Findings {
    topics: Vec<(&'static str, Vec<String>)>,
    values: Map<String, Value>,
    problems: Vec<Problem>,
}

struct Problem {
    severity: &'static str,
    message: String,
    mend: String,
}

impl Findings {
    pub(super) fn topic(
        &mut self,
        key: &'static str,
        lines: impl IntoIterator<Item = String>,
        value: Value,
    ) {
        self.topics.push((key, lines.into_iter().collect()));
        self.values.insert(key.into(), value);
    }

    /// Something that stops allfold from working.
    pub(super) fn error(&mut self, message: impl Display, mend: impl Display) {
        self.problems.push(Problem {
            severity: ERROR,
            message: message.to_string(),
            mend: mend.to_string(),
        });
    }

    /// Something that may cost speed or reach, or put another NCCL in allfold's place.
    pub(super) fn warning(&mut self, message: impl Display, mend: impl Display) {
        self.problems.push(Problem {
            severity: "warning",
            message: message.to_string(),
            mend: mend.to_string(),
        });
    }

    pub(super) fn is_healthy(&self) -> bool {
        self.problems.iter().all(|problem| problem.severity != ERROR)
    }

    pub(super) fn to_json(&self) -> Value {
        let problems = self
            .problems
            .iter()
            .map(|it| json!({"severity": it.severity, "message": it.message, "mend": it.mend}));
        let mut report = Value::Object(self.values.clone());
        report["problems"] = problems.collect();
        report["healthy"] = self.is_healthy().into();
        report
    }
}

impl Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (key, lines) in &self.topics {
            let label = key.replace('_', " ");
            writeln!(f, "{label:15}{}", lines.first().map_or("none", String::as_str))?;
            lines.iter().skip(1).try_for_each(|line| writeln!(f, "{:15}{line}", ""))?;
        }
        if self.problems.is_empty() {
            return write!(f, "\nno problems found");
        }
        self.problems
            .iter()
            .try_for_each(|it| write!(f, "\n{}: {}\n  mend: {}", it.severity, it.message, it.mend))
    }
}
