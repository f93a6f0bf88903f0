//! Why a description matches none of the `java` provider's probes.

use super::events::EVENTS;
use super::loaded::Loaded;
use super::pattern::{Pattern, overload, reason};
use super::{PROVIDER, is_jvm};
use crate::lang::quoted_if_needed;
use crate::probe::Description;
use crate::probe::providers::Searched;
use crate::probe::wording::{nearest, quoted, suggestion, title};

fn near(wanted: &str, names: &[String]) -> String {
    // Classes of one package are all much alike.
    let is_near = |name: &&str| name.contains(wanted) || strsim::osa_distance(wanted, name) <= 2;
    let near = nearest(wanted, names.iter().map(String::as_str)).into_iter().filter(is_near);
    let near = Vec::from_iter(near.map(quoted_if_needed));
    suggestion(&Vec::from_iter(near.iter().map(String::as_str)))
}

pub fn explain(description: &Description, searched: &Searched) -> String {
    let pattern = Pattern::new(description);
    if !pattern.has_methods() && pattern.events.is_empty() {
        let events = quoted(EVENTS.iter().map(|event| event.name));
        return format!("a method has the probes `entry` and `return`, and with no class or method there are {events}");
    }
    let wanted = || searched.iter().filter(|(process, _)| description.matches_provider(PROVIDER, *process));
    let Some(&(process, modules)) = wanted().find(|(_, modules)| is_jvm(&modules.loaded)) else {
        return match wanted().next().filter(|(process, _)| process.named.is_some()) {
            Some((process, modules)) => format!("{} is not a HotSpot JVM that has started", title(*process, modules)),
            None => "the `java` provider needs a JVM: give `-p PID` or `-c COMMAND`, and write `java$target`".into(),
        };
    };
    let (title, Description { module: class, function, .. }) = (title(process, modules), description);
    let Some(loaded) = Loaded::of(process.pid, &modules.loaded) else {
        return format!("{title} has loaded no class yet; only a JVM that is running can list its methods");
    };
    if let Some((class, method)) = loaded.methods(&pattern).first()
        && let Some(obstacle) = method.obstacle
    {
        return format!("`{}.{}` has no probes: {}", class.name.replace('/', "."), method.name, reason(obstacle));
    }
    if !loaded.classes.iter().any(|it| pattern.matches_class(&it.name)) {
        let names = Vec::from_iter(loaded.classes.iter().map(|class| class.name.replace('/', ".")));
        return format!("{title} has not loaded a class `{class}`{}", near(class, &names));
    }
    let all = loaded.methods(&Pattern::new(&Description { function: String::new(), ..description.clone() }));
    let (function, cause) = (function.replace('\\', ""), format!("`{class}` declares no method"));
    let overloads =
        all.iter().filter(|(_, method)| function.split_once('(').is_some_and(|(name, _)| name == method.name));
    match Vec::from_iter(overloads.map(|(_, method)| overload(method, true))) {
        overloads if !overloads.is_empty() => format!("{cause} `{function}`, only {}", quoted(overloads)),
        _ => {
            let names = Vec::from_iter(all.into_iter().map(|(_, method)| method.name));
            format!(
                "{cause} `{function}`, and one that it inherits is probed in its superclass{}",
                near(&function, &names)
            )
        }
    }
}

/// The `java` probe that a description for another provider seems to mean, if a JVM has such a method.
pub fn instead(description: &Description, searched: &Searched) -> Option<String> {
    let mut modules = searched.iter().flat_map(|(_, modules)| &modules.loaded);
    if description.function.is_empty()
        || description.names_provider(PROVIDER)
        || modules.any(|it| description.names_module(it))
    {
        return None;
    }
    let function = description.function.replace("::", ".");
    let (class, method) = function.rsplit_once('.').unwrap_or((&description.module, &function));
    let classes = [class.to_owned(), format!("*.{class}")];
    let (process, modules) = searched.iter().find(|(_, modules)| is_jvm(&modules.loaded))?;
    let loaded = Loaded::of(process.pid, &modules.loaded)?;
    let probes = |class: &String| loaded.probes(&Pattern::new(&Description::new(PROVIDER, class, method, "entry")));
    let found = classes.iter().find_map(|class| probes(class).into_iter().next())?.name;
    let (class, method) = (quoted_if_needed(&found.module), quoted_if_needed(&found.function));
    let name = if description.name == "return" { "return" } else { "entry" };
    Some(format!("that is a Java method, whose probe is `{PROVIDER}$target:{class}:{method}:{name}`"))
}
