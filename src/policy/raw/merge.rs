//! How the keys of a stronger layer merge over those of a weaker one.

use serde_json::json;
use serde_yaml::Value as Yaml;

use super::{
    print,
    read::{FromYaml, OFF, ON, OrOff, Spanned},
    reader::Reader,
    schema::{Definitions, or_words},
};
use crate::policy::yaml::tree::Node;

pub trait Layered: Clone {
    fn overlay(&mut self, stronger: &Self);

    /// The values in force, as they were written.
    fn to_yaml(&self) -> Yaml;
}

/// Values and lists replace.
impl<T: Clone> Layered for Spanned<T> {
    fn overlay(&mut self, stronger: &Self) {
        self.clone_from(stronger);
    }

    fn to_yaml(&self) -> Yaml {
        print::as_written(&self.node)
    }
}

impl<T: Layered> Layered for Option<T> {
    fn overlay(&mut self, stronger: &Self) {
        match (self.as_mut(), stronger) {
            (Some(weaker), Some(stronger)) => weaker.overlay(stronger),
            (None, Some(_)) => self.clone_from(stronger),
            (_, None) => {}
        }
    }

    fn to_yaml(&self) -> Yaml {
        self.as_ref().map_or(Yaml::Null, T::to_yaml)
    }
}

/// Whether a layer sets a key, or any of a group of keys.
pub trait MaybeWritten {
    fn is_written(&self) -> bool;
}

impl<T> MaybeWritten for Option<T> {
    fn is_written(&self) -> bool {
        self.is_some()
    }
}

impl<T: MaybeWritten> MaybeWritten for &T {
    fn is_written(&self) -> bool {
        T::is_written(self)
    }
}

impl<A: MaybeWritten, B: MaybeWritten> MaybeWritten for (A, B) {
    fn is_written(&self) -> bool {
        self.0.is_written() || self.1.is_written()
    }
}

/// As `keys!`, for blocks that merge key by key.
macro_rules! layered {
    ($(
        $(#[doc = $about:literal])*
        struct $name:ident {$(
            $(..$group:ident: $group_type:ident)?
            $($(#[doc = $doc:literal])* $field:ident: $type:ty)?,
        )*}
    )*) => {$(
        $crate::policy::raw::read::keys! {
            $(#[doc = $about])*
            struct $name { $($(..$group: $group_type)? $($(#[doc = $doc])* $field: $type)?,)* }
        }

        const _: () = {
            use $crate::policy::raw::{merge::{Layered, MaybeWritten}, print};

            impl Layered for $name {
                fn overlay(&mut self, stronger: &Self) {
                    $(
                        $(self.$group.overlay(&stronger.$group);)?
                        $(self.$field.overlay(&stronger.$field);)?
                    )*
                }

                fn to_yaml(&self) -> serde_yaml::Value {
                    print::join([$(
                        $(self.$group.to_yaml())?
                        $(print::block([(stringify!($field), self.$field.to_yaml())]))?
                    ),*])
                }
            }

            impl MaybeWritten for $name {
                fn is_written(&self) -> bool {
                    $($(self.$group.is_written())? $(self.$field.is_written())?)||*
                }
            }
        };
    )*};
}
pub(super) use layered;

/// A block that can be `off`. It keeps its keys meanwhile, for a layer that turns it on again.
#[derive(Clone)]
pub struct ToggleBlock<T, const OPT_IN: bool = false> {
    pub on: bool,
    /// Boxed, since most routes write few blocks.
    pub keys: Box<T>,
    pub node: Node,
}

/// A block that is off until it is written. Left empty it is ambiguous, and so an error.
pub type OptInBlock<T> = ToggleBlock<T, true>;

impl<T: FromYaml + Default, const OPT_IN: bool> FromYaml for ToggleBlock<T, OPT_IN> {
    fn read_blank(node: &Node, reader: &mut Reader) -> Option<Self> {
        if OPT_IN && node.is_null() {
            reader.report(node.id, "empty could mean on or off; write `on`, `off` or its keys");
        }
        None
    }

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let on = !reader.is_one_of(node, OFF);
        if node.written().is_some() {
            reader.text(node, "")?;
        }
        let keys =
            if on && !reader.is_one_of(node, ON) { T::read(node, reader)? } else { T::default() };
        Some(Self { on, keys: Box::new(keys), node: node.clone() })
    }

    fn schema(definitions: &mut Definitions) -> serde_json::Value {
        or_words(Some(T::schema(definitions)), json!(["off", false, "on", true]))
    }
}

impl<T: Layered, const OPT_IN: bool> Layered for ToggleBlock<T, OPT_IN> {
    fn overlay(&mut self, stronger: &Self) {
        self.on = stronger.on;
        self.keys.overlay(&stronger.keys);
        self.node.clone_from(&stronger.node);
    }

    fn to_yaml(&self) -> Yaml {
        if self.on { self.keys.to_yaml() } else { "off".into() }
    }
}

pub fn if_on<T, const OPT_IN: bool>(block: &Option<ToggleBlock<T, OPT_IN>>) -> Option<&T> {
    block.as_ref().filter(|block| block.on).map(|block| &*block.keys)
}

/// A list to which each layer adds, the stronger in front. `off` drops the weaker layers' items.
#[derive(Clone)]
pub struct AdditiveList<T> {
    layers: Vec<std::rc::Rc<[Spanned<T>]>>,
    is_off: bool,
}

impl<T> AdditiveList<T> {
    pub fn items(stack: &Option<Self>) -> impl Iterator<Item = &Spanned<T>> {
        stack.iter().flat_map(|stack| stack.layers.iter().rev()).flat_map(|items| items.iter())
    }
}

impl<T: FromYaml> FromYaml for AdditiveList<T> {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let OrOff(items) = OrOff::<Vec<Spanned<T>>>::read(node, reader)?;
        Some(Self { is_off: items.is_none(), layers: items.into_iter().map(Into::into).collect() })
    }

    fn schema(definitions: &mut Definitions) -> serde_json::Value {
        OrOff::<Vec<T>>::schema(definitions)
    }
}

impl<T: Clone> Layered for AdditiveList<T> {
    fn overlay(&mut self, stronger: &Self) {
        if stronger.is_off {
            self.layers.clear();
        }
        self.layers.extend_from_slice(&stronger.layers);
    }

    fn to_yaml(&self) -> Yaml {
        let items = self.layers.iter().rev().flat_map(|items| items.iter());
        items.map(Layered::to_yaml).collect()
    }
}

/// Replaces a default with a computed value, which `check --print` shows as `shown`.
pub fn set_computed<T>(key: &mut Spanned<T>, value: T, shown: impl ToString) {
    key.value = value;
    key.node.kind = Node::literal(shown).kind;
}
