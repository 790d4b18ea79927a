//! Assigns one of the server's tenants to each tenant of a scenario.

use std::path::Path;

use toml::{Table, Value};

use crate::scenario::{Tenant, parse_toml};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Account {
    /// The tenant's label in the server's metrics, if that is known.
    pub name: Option<String>,
    pub key: Option<String>,
}

pub struct Accounts(Vec<Account>);

impl Accounts {
    pub fn sole(key: Option<String>) -> Self {
        Self(vec![Account { name: None, key }])
    }

    /// Collects accounts from `NAME=KEY` pairs, and then from the first key of each tenant in a server's tenants file.
    /// Returns `None` if neither is given.
    pub fn named(pairs: &[String], file: Option<&Path>) -> Result<Option<Self>, String> {
        let account = |(name, key): (&str, &str)| Account { name: Some(name.to_owned()), key: Some(key.to_owned()) };
        let pairs: Option<Vec<_>> = pairs.iter().map(|pair| pair.split_once('=').map(account)).collect();
        let mut accounts = pairs.ok_or("--key must be NAME=KEY")?;
        if let Some(path) = file {
            let table = std::fs::read_to_string(path)
                .map_err(|error| error.to_string())
                .and_then(|text| parse_toml::<Table>(&text));
            let table = table.map_err(|cause| format!("{}: {cause}", path.display()))?;
            accounts.extend(table.get("tenant").and_then(Value::as_array).into_iter().flatten().filter_map(|tenant| {
                let keys = tenant.get("keys")?;
                Some(account((tenant.get("name")?.as_str()?, keys.get(0).unwrap_or(keys).as_str()?)))
            }));
            if accounts.is_empty() {
                return Err(format!("{} has no tenant with plain `keys`; give --key NAME=KEY", path.display()));
            }
        }
        Ok((!accounts.is_empty()).then_some(Self(accounts)))
    }

    pub fn any_key(&self) -> Option<&str> {
        self.0[0].key.as_deref()
    }

    /// Returns an account for each tenant: the one with the same name, or else the next spare one.
    pub fn assign(&self, tenants: &[Tenant]) -> Result<Vec<&Account>, String> {
        let is_named = |account: &Account, tenant: &Tenant| account.name.as_ref() == Some(&tenant.name);
        let mut spare = self.0.iter().filter(|account| !tenants.iter().any(|tenant| is_named(account, tenant)));
        let assigned = tenants
            .iter()
            .map(|tenant| self.0.iter().find(|account| is_named(account, tenant)).or_else(|| spare.next()));
        assigned.collect::<Option<_>>().ok_or_else(|| {
            format!(
                "it has {} tenants, and needs a key for each: give the server's --tenants FILE, or --key NAME=KEY",
                tenants.len()
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scenario::Scenario;

    #[test]
    fn a_name_matches_first_and_no_key_plays_two_parts() {
        let tenants = Scenario::load("noisy-neighbour").unwrap().tenants;
        let accounts = Accounts::named(&["light=1".to_owned(), "other=2=".to_owned()], None).unwrap().unwrap();
        let keys: Vec<_> = accounts.assign(&tenants).unwrap().iter().map(|account| account.key.as_deref()).collect();
        assert_eq!(keys, [Some("2="), Some("1")]);
        assert!(Accounts::sole(None).assign(&tenants).unwrap_err().contains("a key for each"));
    }
}
