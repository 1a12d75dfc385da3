//! Finds the text of elements in XML. Names are compared without their namespace prefix, and no
//! entity is expanded beyond the five that XML itself defines.

use quick_xml::{Reader, escape::resolve_xml_entity, events::Event};

use super::{json::Visit, without_mark};
use crate::policy::Step;

/// The reader keeps the name of every open element.
const MAX_DEPTH: usize = 128;

/// Visits the elements at `path`. Returns false if the text broke off before its root ended.
pub(super) fn find(text: &[u8], path: &[Step], visit: Visit<'_, '_>) -> bool {
    let text = without_mark(text).trim_ascii_start();
    if !text.starts_with(b"<") {
        return false;
    }
    let mut reader = Reader::from_reader(text);
    reader.config_mut().expand_empty_elements = true;
    // Of the `depth` open elements, the outermost `matched` are on the path.
    let (mut depth, mut matched) = (0, 0);
    let mut content = String::new();
    loop {
        let inside = matched == path.len();
        match reader.read_event() {
            Ok(Event::Start(element)) if depth < MAX_DEPTH => {
                let on_path = path.get(depth).is_some_and(|step| match step {
                    Step::Each => true,
                    Step::Key(name) => element.local_name().into_inner() == name,
                });
                matched += usize::from(on_path && matched == depth);
                depth += 1;
            }
            Ok(Event::End(_)) => {
                if inside && depth == matched {
                    visit(content.trim().as_bytes().to_vec().into());
                    content.clear();
                }
                depth = depth.saturating_sub(1);
                matched = matched.min(depth);
                if depth == 0 {
                    return true;
                }
            }
            Ok(Event::Text(piece)) if inside => content.push_str(&piece),
            Ok(Event::CData(piece)) if inside => content.push_str(&piece),
            Ok(Event::GeneralRef(name)) if inside => match name.resolve_char_ref() {
                Ok(Some(character)) => content.push(character),
                _ => content.push_str(resolve_xml_entity(&name).unwrap_or_default()),
            },
            Ok(Event::Start(_) | Event::Eof) | Err(_) => return false,
            Ok(_) => {}
        }
    }
}
