//! Suggestions for misspelt names.

/// The candidate that `typed` most plausibly meant.
pub fn nearest<S: AsRef<str>>(typed: &str, candidates: impl IntoIterator<Item = S>) -> Option<S> {
    let typed = typed.to_lowercase();
    let scored = candidates.into_iter().map(|candidate| {
        let name = candidate.as_ref().to_lowercase();
        let edits = strsim::normalized_damerau_levenshtein(&typed, &name);
        let abbreviates = typed.len() > 2 && name.starts_with(&typed);
        (if abbreviates { edits.max(0.6) } else { edits }, candidate)
    });
    let best = scored.reduce(|best, next| if next.0 > best.0 { next } else { best });
    best.filter(|(score, _)| *score >= 0.5).map(|(_, candidate)| candidate)
}

/// "did you mean `x`?", or else `otherwise`.
pub fn suggest<S: AsRef<str>>(
    typed: &str,
    candidates: impl IntoIterator<Item = S>,
    otherwise: &str,
) -> String {
    match nearest(typed, candidates) {
        Some(name) => format!("did you mean `{}`?", name.as_ref()),
        None => otherwise.to_owned(),
    }
}
