//! Names for what a relay owns. A key is never reused, so a stale one finds nothing.

slotmap::new_key_type! {
    pub struct ClientKey;
    pub struct LinkKey;
    pub(super) struct ProfileKey;
}
