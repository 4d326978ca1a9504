//! Finds the primary of each group, by the word of enough servers that no two replicas can hear
//! different things at one time.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use redis::{RedisConnectionInfo, Value};

use super::ValkeySettings;
use super::keys::{self, CLUSTER_GROUPS};
use super::link::{Fault, FaultKind, Link};
use super::scripts::FITNESS;
use super::url::{Node, Url};

/// The first with script flags.
const SERVER_VERSION_MIN: u32 = 7;

pub struct Topology {
    url: Url,
    tls: Option<Option<Vec<u8>>>,
    is_cluster: bool,
    links: Mutex<HashMap<Node, Link>>,
    /// A Cluster's nodes as last heard of, and the primary of each group.
    heard: Mutex<(BTreeSet<Node>, Vec<Node>)>,
}

/// The link for each group.
pub type Groups = Arc<[Link]>;

impl Topology {
    pub async fn new(settings: &ValkeySettings) -> Result<Self, Fault> {
        let mut url = settings.url.clone();
        url.password = settings.password.clone().or(url.password);
        let read = |path| {
            std::fs::read(path).map_err(|error| Fault::unfit(format!("cannot read the CA {path:?}: {error}")))
        };
        let tls = if url.tls { Some(settings.ca.as_ref().map(read).transpose()?) } else { None };
        let mut this = Self { url, tls, is_cluster: false, links: Mutex::default(), heard: Mutex::default() };
        if this.url.service.is_none() {
            let ask = async |node| this.link(node).await?.info(&["cluster"]).await;
            let info = first_answer(this.url.nodes.iter().map(ask)).await?;
            this.is_cluster = info.get("cluster_enabled") == Some(1);
            if !this.is_cluster && this.url.nodes.len() > 1 {
                return Err(Fault::unfit("the URL lists several servers, but they are not a Cluster"));
            }
        }
        Ok(this)
    }

    pub fn group_count(&self) -> usize {
        if self.is_cluster { CLUSTER_GROUPS } else { 1 }
    }

    pub async fn confirm(&self) -> Result<Groups, Fault> {
        match &self.url.service {
            Some(service) => Ok([self.link(&self.ask_sentinels(service).await?).await?].into()),
            None if self.is_cluster => self.ask_cluster().await,
            None => Ok([self.link(&self.url.nodes[0]).await?].into()),
        }
    }

    async fn ask_sentinels(&self, service: &str) -> Result<Node, Fault> {
        let ask = async |sentinel| {
            let question = redis::cmd("SENTINEL").arg("get-master-addr-by-name").arg(service).clone();
            let answer: Option<(String, u16)> = self.link(sentinel).await?.query(&question).await?;
            let unknown =
                || Fault::unfit(format!("the sentinel {sentinel} knows no primary called {service:?}"));
            answer.map(|(host, port)| Node { host, port }).ok_or_else(unknown)
        };
        let mut answers: FuturesUnordered<_> = self.url.nodes.iter().map(ask).collect();
        let (mut votes, mut fault) = (Vec::new(), Fault::other("they disagree"));
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(primary) => {
                    votes.push(primary.clone());
                    if 2 * votes.iter().filter(|&vote| *vote == primary).count() > self.url.nodes.len() {
                        return Ok(primary);
                    }
                }
                Err(latest) => fault = latest,
            }
        }
        Err(Fault {
            kind: if fault.kind == FaultKind::Unfit { fault.kind } else { FaultKind::Other },
            text: format!("no majority of the sentinels names one primary: {}", fault.text),
        })
    }

    /// Every primary must give the same map. One that has not failed over is in the old map and the new.
    async fn ask_cluster(&self) -> Result<Groups, Fault> {
        let (mut nodes, mut map) = self.heard.lock().clone();
        if map.is_empty() {
            nodes.extend(self.url.nodes.iter().cloned());
            // A node that is behind must not always be the one to answer.
            let mut nodes = Vec::from_iter(nodes);
            fastrand::shuffle(&mut nodes);
            map = first_answer(nodes.iter().map(|node| self.map_of(node))).await?.1;
        }
        let primaries: BTreeSet<_> = map.iter().collect();
        let answers = join_all(primaries.iter().map(|node| self.map_of(node))).await;
        let agreed: HashMap<_, _> = (answers.iter().flatten())
            .filter(|(_, theirs)| *theirs == map)
            .map(|(link, _)| (link.node(), link))
            .collect();
        if agreed.len() == primaries.len() {
            let groups = map.iter().map(|node| agreed[node].clone()).collect();
            self.heard.lock().1 = map.clone();
            return Ok(groups);
        }
        let other_map = answers.iter().flatten().map(|(_, theirs)| theirs).find(|&theirs| *theirs != map);
        self.heard.lock().1 = match other_map {
            Some(other) => other.clone(),
            None if agreed.is_empty() => Vec::new(),
            None => map.clone(),
        };
        Err(match answers.iter().find_map(|answer| answer.as_ref().err()) {
            Some(fault) if other_map.is_none() => fault.clone(),
            _ => Fault::other("the Cluster's primaries disagree about its slots"),
        })
    }

    async fn map_of(&self, node: &Node) -> Result<(Link, Vec<Node>), Fault> {
        let link = self.link(node).await?;
        let ranges: Vec<Vec<Value>> = link.query(redis::cmd("CLUSTER").arg("SLOTS")).await?;
        let ranges: Vec<_> = ranges.iter().filter_map(|range| slot_range(range, node)).collect();
        let primary = |group| {
            let serving = ranges.iter().find(|(slots, _)| slots.contains(&keys::slot(group).into()));
            serving.and_then(|(_, nodes)| nodes.first().cloned())
        };
        let map: Option<_> = (0..CLUSTER_GROUPS).map(primary).collect();
        let map =
            map.ok_or_else(|| Fault::other(format!("{node}: the Cluster has slots that no node serves")))?;
        self.heard.lock().0 = ranges.into_iter().flat_map(|(_, nodes)| nodes).collect();
        Ok((link, map))
    }

    async fn link(&self, node: &Node) -> Result<Link, Fault> {
        if let Some(link) = self.links.lock().get(node).filter(|link| !link.is_broken()) {
            return Ok(link.clone());
        }
        let is_sentinel = self.url.service.is_some() && self.url.nodes.contains(node);
        let anonymous = RedisConnectionInfo::default().set_skip_set_lib_name();
        let mut login = anonymous.clone().set_db(if is_sentinel { 0 } else { self.url.database.into() });
        if let Some(username) = &self.url.username {
            login = login.set_username(username);
        }
        if let Some(password) = &self.url.password {
            login = login.set_password(password);
        }
        let link = match Link::connect(node, login, self.tls.as_ref()).await {
            // Sentinels often have no password of their own.
            Err(fault) if is_sentinel && fault.kind == FaultKind::Unfit => {
                Link::connect(node, anonymous, self.tls.as_ref()).await?
            }
            connected => connected?,
        };
        let mut links = self.links.lock();
        links.retain(|_, link| !link.is_broken());
        links.insert(node.clone(), link.clone());
        Ok(link)
    }
}

/// One entry of CLUSTER SLOTS: the slots, and their nodes with the primary first.
fn slot_range(range: &[Value], asked: &Node) -> Option<(std::ops::RangeInclusive<i64>, Vec<Node>)> {
    let [Value::Int(first), Value::Int(last), nodes @ ..] = range else { return None };
    let node = |node: &Value| {
        let [host, Value::Int(port), ..] = node.as_sequence()? else { return None };
        let host = redis::from_redis_value_ref::<String>(host).ok().filter(|host| !host.is_empty());
        Some(Node { host: host.unwrap_or_else(|| asked.host.clone()), port: u16::try_from(*port).ok()? })
    };
    Some((*first..=*last, nodes.iter().map(node).collect::<Option<_>>()?))
}

async fn first_answer<T>(
    calls: impl Iterator<Item = impl Future<Output = Result<T, Fault>>>,
) -> Result<T, Fault> {
    let mut answers: FuturesUnordered<_> = calls.collect();
    let mut faults = Vec::new();
    while let Some(answer) = answers.next().await {
        match answer {
            Ok(answer) => return Ok(answer),
            Err(fault) => faults.push(fault),
        }
    }
    let telling = faults.into_iter().min_by_key(|fault| fault.kind != FaultKind::Unfit);
    Err(telling.unwrap_or_else(|| Fault::other("there is no server to ask")))
}

/// One group of each primary.
pub fn primaries(groups: &Groups) -> Vec<keys::Group> {
    (0..groups.len()).filter(|&group| !groups[..group].iter().any(|other| other.is(&groups[group]))).collect()
}

/// Turns down a server that could not keep the promises.
pub async fn check_server(link: &Link) -> Result<(), Fault> {
    let (node, info) = (link.node(), link.info(&["server"]).await?);
    let version: String = info.get("redis_version").unwrap_or_default();
    if version.split('.').next().and_then(|major| major.parse().ok()) < Some(SERVER_VERSION_MIN) {
        return Err(Fault::unfit(format!(
            "{node} has version {version:?}; Valkey, or Redis 7 or later, is needed"
        )));
    }
    if let Some(command) = link.run::<Option<String>>(&FITNESS, &[], &[]).await? {
        return Err(Fault::unfit(format!(
            "{node} does not let scripts call {command}. kdedup needs INFO there to notice a failover, and TIME to end \
             leases. Grant both to its user; Redis Cloud and ElastiCache Serverless cannot"
        )));
    }
    let memory = link.info(&["memory"]).await?;
    match (memory.get::<u64>("maxmemory"), memory.get::<String>("maxmemory_policy")) {
        (Some(1..), Some(policy)) if policy != "noeviction" => Err(Fault::unfit(format!(
            "{node} evicts keys when it is full (maxmemory-policy is {policy:?}); set it to noeviction"
        ))),
        _ => Ok(()),
    }
}
