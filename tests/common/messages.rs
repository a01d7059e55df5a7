//! Short ways to write Kafka's messages.

/// A message with these fields, and defaults in the rest.
macro_rules! new {
    ($message:ty $(, $field:ident = $value:expr)* $(,)?) => {
        with!(<$message>::default() $(, $field = $value)*)
    };
}

/// A copy of a message with these fields changed.
macro_rules! with {
    ($message:expr $(, $field:ident = $value:expr)* $(,)?) => {{
        #[allow(unused_mut)]
        let mut message = $message.clone();
        $(message.$field = $value;)*
        message
    }};
}
