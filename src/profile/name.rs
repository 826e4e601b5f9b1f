//! Reading and shortening the names of functions.

/// Its bracket opens no list of parameters.
const ANONYMOUS: &str = "(anonymous namespace)::";

/// Splits `<inside>rest` at its matching bracket.
fn bracketed(text: &str) -> Option<(&str, &str)> {
    let (text, mut depth, mut previous) = (text.strip_prefix('<')?, 1, 0);
    let end = text.bytes().position(|byte| {
        depth += i32::from(byte == b'<') - i32::from(byte == b'>' && previous != b'-');
        previous = byte;
        depth == 0
    })?;
    Some((&text[..end], &text[end + 1..]))
}

/// `text` without anything in angle brackets.
fn outside_brackets(mut text: &str) -> String {
    let mut kept = String::new();
    while let Some((before, from_bracket)) = text.find('<').map(|at| text.split_at(at)) {
        // One that is never closed belongs to an operator of C++.
        let Some((_, rest)) = bracketed(from_bracket) else { break };
        kept += before.strip_suffix("::").unwrap_or(before);
        text = rest;
    }
    kept + text
}

/// The type, the trait or nothing, and the rest of `<Type as Trait>::method`, without generics.
fn parts_of_method(name: &str) -> Option<(String, String, String)> {
    let (inside, rest) = bracketed(name)?;
    let inside = outside_brackets(inside);
    let (kind, of_trait) = inside.split_once(" as ").unwrap_or((&inside, ""));
    let is_mark = |letter| "&*[( ".contains(letter);
    let kind = ["mut ", "const ", "dyn "]
        .iter()
        .fold(kind.trim_start_matches(is_mark), |kind, word| kind.trim_start_matches(word));
    Some((kind.trim_end_matches([']', ')']).into(), of_trait.into(), outside_brackets(rest)))
}

/// A plain path. A method goes under its type, or its trait if the type has no path.
pub(super) fn without_generics(name: &str) -> String {
    match parts_of_method(name) {
        Some((kind, of_trait, rest)) if kind.contains("::") || of_trait.is_empty() => kind + &rest,
        Some((_, of_trait, rest)) => of_trait + &rest,
        None => outside_brackets(name),
    }
}

/// The crates or namespaces that a function may be from: that of its path, or of its type and its
/// trait. None for a function of C, or one with only a short name.
pub(super) fn crates_of(name: &str) -> Vec<String> {
    let name = &name.replace(ANONYMOUS, "");
    let first_word = |path: &str| {
        let (start, _) = path.split('(').next()?.split_once("::")?;
        // A function of C++ may have its result's type first.
        start.rsplit([' ', '&', '[']).next().map(String::from)
    };
    let Some((kind, of_trait, _)) = parts_of_method(name) else {
        return first_word(&outside_brackets(name)).into_iter().collect();
    };
    let crates: Vec<_> = [kind, of_trait].iter().filter_map(|path| first_word(path)).collect();
    // Only the standard library can give methods to `[T]` or `str`.
    if crates.is_empty() { vec!["core".into()] } else { crates }
}

/// At most `room` letters that keep the function: generics go first, then the path from its start.
pub(crate) fn shortened(label: &str, room: usize) -> String {
    let fits = |text: &str| text.chars().count() <= room;
    if fits(label) {
        return label.into();
    }
    // What follows is a place, or the parameters of C++.
    let plain = without_generics(label).replace(ANONYMOUS, "");
    let (path, tail) = plain.split_at(plain.find(" (").or(plain.find('(')).unwrap_or(plain.len()));
    let words: Vec<_> = path.split("::").collect();
    // A closure is known by the function that it is in.
    let Some(function) = words.iter().rposition(|word| !word.starts_with('{')) else {
        // Or else only by its place.
        let place = tail.trim_matches([' ', '(', ')']);
        let choices = [&plain, place, place.rsplit('/').next().unwrap_or(place)];
        return choices
            .into_iter()
            .find(|it| !it.is_empty() && fits(it))
            .map_or_else(|| cut(path, room), String::from);
    };
    let from = |start: usize| words[start..=function].join("::");
    let choices = [plain.clone(), path.into()].into_iter().chain((0..=function).map(from));
    { choices }.find(|it| fits(it)).unwrap_or_else(|| cut(words[function], room))
}

/// A file's package and its path under `src`, or else its name.
pub(crate) fn short_path(file: &str) -> String {
    let last = |path: &str| path.rsplit('/').next().unwrap_or(path).to_owned();
    file.rsplit_once("/src/")
        .map_or_else(|| last(file), |(package, path)| last(package) + "/" + path)
}

fn cut(text: &str, room: usize) -> String {
    text.chars().take(room.saturating_sub(1)).chain(['…']).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shortened_name_keeps_its_function() {
        let poll = "<tower::util::Oneshot<S, fn(u8) -> Vec<u8>> as core::future::Future>::poll";
        for (label, room, expected) in [
            (poll, 99, poll),
            (poll, 30, "tower::util::Oneshot::poll"),
            (poll, 15, "Oneshot::poll"),
            (poll, 4, "poll"),
            ("<T as shop::Priced>::price::<u8>", 20, "shop::Priced::price"),
            ("<&mut shop::Cart>::total", 20, "shop::Cart::total"),
            ("shop::<impl core::ops::Add for shop::Cart>::add", 20, "shop::add"),
            ("shop::checkout::{{closure}}::{{closure}}", 20, "shop::checkout"),
            ("shop::checkout_with_coupon::{{closure}}", 9, "checkout…"),
            ("insert<u32, alloc::vec::Vec<u8>> (shop/cart.rs:7)", 25, "insert (shop/cart.rs:7)"),
            ("insert<u32, alloc::vec::Vec<u8>> (shop/cart.rs:7)", 10, "insert"),
            ("{async_fn#0} (shop/cart.rs:7)", 10, "cart.rs:7"),
            ("rocksdb::Arena::Grow(unsigned long, rocksdb::Kind)", 12, "Arena::Grow"),
            ("rocksdb::(anonymous namespace)::Grow(unsigned long)", 15, "rocksdb::Grow"),
            ("größe::zählen_und_wägen", 6, "zähle…"),
        ] {
            assert_eq!(shortened(label, room), expected);
        }
    }

    #[test]
    fn a_method_has_the_crates_of_its_type_and_its_trait() {
        for (name, crates) in [
            ("alloc::raw_vec::finish_grow", &["alloc"][..]),
            ("<alloc::vec::Vec<shop::Item>>::push", &["alloc"]),
            ("<&mut std::fs::File as shop::Load<u8>>::load", &["std", "shop"]),
            ("<[T]>::to_vec", &["core"]),
            ("with_capacity_in<alloc::alloc::Global>", &[]),
            ("sqlite3Malloc", &[]),
            ("void std::vector<int>::_M_realloc_insert<int>(int&&)", &["std"]),
            ("grow(std::string)", &[]),
            ("(anonymous namespace)::grow(int)", &[]),
            ("std::(anonymous namespace)::grow(int)", &["std"]),
        ] {
            assert_eq!(crates_of(name), crates, "{name}");
        }
    }
}
