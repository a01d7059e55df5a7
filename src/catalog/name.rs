//! Kafka's rule for topic names that are too alike.

/// Metric names spell '.' as '_', so two topics may not differ in that alone. `None` for a name
/// that can collide with no other.
pub(super) fn collision_key(name: &str) -> Option<String> {
    name.contains(['.', '_']).then(|| name.replace('.', "_"))
}
