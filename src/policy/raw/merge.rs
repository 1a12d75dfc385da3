//! How a stronger layer is laid on a weaker one.

use serde_json::json;
use serde_yaml::Value as Yaml;

use super::{
    print,
    read::{At, OFF, ON, OrOff, Read},
    reader::Reader,
    schema::{Definitions, or_words},
    tree::{Kind, Node},
};

pub trait Layered: Clone {
    fn lay(&mut self, stronger: &Self);

    /// The values in force, as they were written.
    fn show(&self) -> Yaml;
}

/// Values and lists replace.
impl<T: Clone> Layered for At<T> {
    fn lay(&mut self, stronger: &Self) {
        self.clone_from(stronger);
    }

    fn show(&self) -> Yaml {
        print::as_written(&self.node)
    }
}

impl<T: Layered> Layered for Option<T> {
    fn lay(&mut self, stronger: &Self) {
        match (self.as_mut(), stronger) {
            (Some(weaker), Some(stronger)) => weaker.lay(stronger),
            (None, Some(_)) => self.clone_from(stronger),
            (_, None) => {}
        }
    }

    fn show(&self) -> Yaml {
        self.as_ref().map_or(Yaml::Null, T::show)
    }
}

/// As `keys!`, for blocks that merge key by key.
macro_rules! layered {
    ($(
        $(#[doc = $about:literal])*
        struct $name:ident { $($(#[doc = $doc:literal])* $field:ident: $type:ty,)* }
    )*) => {$(
        $crate::policy::read::keys! {
            $(#[doc = $about])*
            struct $name { $($(#[doc = $doc])* $field: $type,)* }
        }

        impl $crate::policy::layer::Layered for $name {
            fn lay(&mut self, stronger: &Self) {
                $(self.$field.lay(&stronger.$field);)*
            }

            fn show(&self) -> serde_yaml::Value {
                $crate::policy::print::block([$((stringify!($field), self.$field.show())),*])
            }
        }
    )*};
}
pub(super) use layered;

/// A block that can be `off`. It keeps its keys meanwhile, for a layer that turns it on again.
#[derive(Clone)]
pub struct Switch<T, const OPT_IN: bool = false> {
    pub on: bool,
    /// Boxed, since most routes write few blocks.
    pub keys: Box<T>,
    pub node: Node,
}

/// A block whose very presence turns something on, so that leaving it empty is unclear.
pub type OptIn<T> = Switch<T, true>;

impl<T: Read + Default, const OPT_IN: bool> Read for Switch<T, OPT_IN> {
    fn read_blank(node: &Node, reader: &mut Reader) -> Option<Self> {
        if OPT_IN && node.is_null() {
            reader.report(node.mark, "empty could mean on or off; write `on`, `off` or its keys");
        }
        None
    }

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let on = !reader.says(node, OFF);
        if node.written().is_some() {
            reader.text(node, "")?;
        }
        let keys = if on && !reader.says(node, ON) { T::read(node, reader)? } else { T::default() };
        Some(Self { on, keys: Box::new(keys), node: node.clone() })
    }

    fn schema(definitions: &mut Definitions) -> serde_json::Value {
        or_words(Some(T::schema(definitions)), json!(["off", false, "on", true]))
    }
}

impl<T: Layered, const OPT_IN: bool> Layered for Switch<T, OPT_IN> {
    fn lay(&mut self, stronger: &Self) {
        self.on = stronger.on;
        self.keys.lay(&stronger.keys);
        self.node.clone_from(&stronger.node);
    }

    fn show(&self) -> Yaml {
        if self.on { self.keys.show() } else { "off".into() }
    }
}

pub fn if_on<T, const OPT_IN: bool>(block: &Option<Switch<T, OPT_IN>>) -> Option<&T> {
    block.as_ref().filter(|block| block.on).map(|block| &*block.keys)
}

/// A list to which each layer adds, the stronger in front. `off` drops the weaker layers' items.
#[derive(Clone)]
pub struct Stack<T> {
    layers: Vec<std::rc::Rc<[At<T>]>>,
    is_off: bool,
}

impl<T> Stack<T> {
    pub fn items(stack: &Option<Self>) -> impl Iterator<Item = &At<T>> {
        stack.iter().flat_map(|stack| stack.layers.iter().rev()).flat_map(|items| items.iter())
    }
}

impl<T: Read> Read for Stack<T> {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let OrOff(items) = OrOff::<Vec<At<T>>>::read(node, reader)?;
        Some(Self { is_off: items.is_none(), layers: items.into_iter().map(Into::into).collect() })
    }

    fn schema(definitions: &mut Definitions) -> serde_json::Value {
        OrOff::<Vec<T>>::schema(definitions)
    }
}

impl<T: Clone> Layered for Stack<T> {
    fn lay(&mut self, stronger: &Self) {
        if stronger.is_off {
            self.layers.clear();
        }
        self.layers.extend_from_slice(&stronger.layers);
    }

    fn show(&self) -> Yaml {
        let items = self.layers.iter().rev().flat_map(|items| items.iter());
        items.map(Layered::show).collect()
    }
}

/// A value that seawall has worked out, in place of a default.
pub fn derive<T>(key: &mut At<T>, value: T, shown: impl ToString) {
    key.value = value;
    key.node.kind = Kind::Literal(shown.to_string().into());
}
