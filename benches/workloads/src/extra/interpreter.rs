//! A tree-walking Lisp with counted references: a frame for each call, cells, closures and strings.

use std::collections::HashMap;
use std::iter::Peekable;
use std::rc::Rc;

const PROGRAM: &str = "
    (def range (fn (n) (if (< 0 n) (cons n (range (- n 1))) nil)))
    (def map (fn (f list) (if list (cons (f (head list)) (map f (tail list))) nil)))
    (def fold (fn (f sum list) (if list (fold f (f sum (head list)) (tail list)) sum)))
    (def node (fn (key left right) (cons key (cons left right))))
    (def insert (fn (tree key)
        (if tree
            (if (< key (head tree))
                (node (head tree) (insert (head (tail tree)) key) (tail (tail tree)))
                (node (head tree) (head (tail tree)) (insert (tail (tail tree)) key)))
            (node key nil nil))))
    (def show (fn (tree)
        (if tree (text (show (head (tail tree))) (head tree) (show (tail (tail tree)))) (text))))
    (def round (fn (seed)
        (fold insert nil (map (fn (n) (% (* (+ n seed) (* n 7919)) 10007)) (range 300)))))
    (fold (fn (sum tree) (+ sum (length (show tree)))) 0 (map round (range 100)))";

#[derive(Clone)]
enum Expr {
    Number(i64),
    Name(&'static str),
    List(Rc<[Expr]>),
}

#[derive(Clone)]
enum Value {
    Nil,
    Number(i64),
    Text(Rc<str>),
    Pair(Rc<(Value, Value)>),
    /// Parameters, body and the frame that it was made in.
    Closure(Rc<(Rc<[Expr]>, Expr, Scope)>),
}

type Scope = Option<Rc<Frame>>;
type Globals = HashMap<&'static str, Value>;

struct Frame {
    bindings: Vec<(&'static str, Value)>,
    outer: Scope,
}

pub fn run() -> u64 {
    let spaced = PROGRAM.replace('(', " ( ").replace(')', " ) ").leak();
    let mut tokens = spaced.split_whitespace().peekable();
    let (mut globals, mut last) = (Globals::from([("nil", Value::Nil)]), Value::Nil);
    while tokens.peek().is_some() {
        last = eval(&parse(&mut tokens), &None, &mut globals);
    }
    let Value::Number(result) = last else { panic!("the program must end with a number") };
    result as u64
}

fn parse(tokens: &mut Peekable<impl Iterator<Item = &'static str>>) -> Expr {
    let token = tokens.next().expect("a list is not closed");
    if token != "(" {
        return token.parse().map_or(Expr::Name(token), Expr::Number);
    }
    let mut items = Vec::new();
    while tokens.next_if_eq(&")").is_none() {
        items.push(parse(tokens));
    }
    Expr::List(items.into())
}

fn eval(expr: &Expr, scope: &Scope, globals: &mut Globals) -> Value {
    let items = match expr {
        Expr::Number(number) => return Value::Number(*number),
        Expr::Name(name) => return look_up(name, scope, globals),
        Expr::List(items) => items,
    };
    match &items[..] {
        [Expr::Name("def"), Expr::Name(name), value] => {
            let value = eval(value, scope, globals);
            globals.insert(name, value);
            Value::Nil
        }
        [Expr::Name("fn"), Expr::List(parameters), body] => {
            Value::Closure(Rc::new((parameters.clone(), body.clone(), scope.clone())))
        }
        [Expr::Name("if"), test, then, otherwise] => {
            let failed = matches!(eval(test, scope, globals), Value::Nil);
            eval(if failed { otherwise } else { then }, scope, globals)
        }
        [Expr::Name(name), arguments @ ..] => {
            let arguments: Vec<_> = arguments.iter().map(|it| eval(it, scope, globals)).collect();
            built_in(name, &arguments)
                .unwrap_or_else(|| call(look_up(name, scope, globals), arguments, globals))
        }
        _ => panic!("a list must start with a name"),
    }
}

fn look_up(name: &str, mut scope: &Scope, globals: &Globals) -> Value {
    while let Some(frame) = scope {
        if let Some((_, value)) = frame.bindings.iter().find(|(bound, _)| *bound == name) {
            return value.clone();
        }
        scope = &frame.outer;
    }
    globals[name].clone()
}

fn call(function: Value, arguments: Vec<Value>, globals: &mut Globals) -> Value {
    let Value::Closure(closure) = function else { panic!("only a closure can be called") };
    let (parameters, body, outer) = &*closure;
    let names = parameters.iter().map(|parameter| match parameter {
        Expr::Name(name) => *name,
        _ => panic!("a parameter must be a name"),
    });
    let frame = Frame { bindings: names.zip(arguments).collect(), outer: outer.clone() };
    eval(body, &Some(Rc::new(frame)), globals)
}

fn built_in(name: &str, arguments: &[Value]) -> Option<Value> {
    use Value::{Nil, Number, Pair, Text};
    Some(match (name, arguments) {
        ("+", [Number(a), Number(b)]) => Number(a + b),
        ("-", [Number(a), Number(b)]) => Number(a - b),
        ("*", [Number(a), Number(b)]) => Number(a * b),
        ("%", [Number(a), Number(b)]) => Number(a % b),
        ("<", [Number(a), Number(b)]) if a < b => Number(1),
        ("<", [Number(_), Number(_)]) => Nil,
        ("cons", [head, tail]) => Pair(Rc::new((head.clone(), tail.clone()))),
        ("head", [Pair(pair)]) => pair.0.clone(),
        ("tail", [Pair(pair)]) => pair.1.clone(),
        ("length", [Text(text)]) => Number(text.len() as i64),
        ("text", parts) => Text(parts.iter().map(to_text).collect::<String>().into()),
        _ => return None,
    })
}

fn to_text(value: &Value) -> String {
    match value {
        Value::Number(number) => number.to_string(),
        Value::Text(text) => text.to_string(),
        _ => panic!("only numbers and text can be shown"),
    }
}
