package lab

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"net"
	"os"
	"time"

	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
)

// authority signs every certificate of one lab. Its key is never written down.
type authority struct {
	key         *ecdsa.PrivateKey
	certificate *x509.Certificate
}

// credential is a certificate and its key, in PEM.
type credential struct{ certificate, key []byte }

func newAuthority() (*authority, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	certificate, err := cert.NewSelfSignedCACert(cert.Config{CommonName: "gpupack-lab"}, key)
	return &authority{key: key, certificate: certificate}, err
}

func certificatePEM(der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: cert.CertificateBlockType, Bytes: der})
}

func (a *authority) pem() []byte { return certificatePEM(a.certificate.Raw) }

// issue returns a credential for a user, which can also serve the given hosts.
func (a *authority) issue(user string, groups []string, hosts ...string) (credential, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return credential{}, err
	}
	template := &x509.Certificate{
		Subject:     pkix.Name{CommonName: user, Organization: groups},
		NotBefore:   a.certificate.NotBefore,
		NotAfter:    time.Now().AddDate(1, 0, 0),
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth, x509.ExtKeyUsageServerAuth},
	}
	for _, host := range hosts {
		if ip := net.ParseIP(host); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, host)
		}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, a.certificate, key.Public(), a.key)
	if err != nil {
		return credential{}, err
	}
	keyPEM, err := keyutil.MarshalPrivateKeyToPEM(key)
	return credential{certificate: certificatePEM(der), key: keyPEM}, err
}

// writeCredential writes base.crt and base.key.
func (a *authority) writeCredential(base, user string, groups []string, hosts ...string) error {
	c, err := a.issue(user, groups, hosts...)
	if err != nil {
		return err
	}
	return errors.Join(os.WriteFile(base+".crt", c.certificate, 0o600), os.WriteFile(base+".key", c.key, 0o600))
}

func (a *authority) writeKubeconfig(path, address, user string, groups ...string) error {
	c, err := a.issue(user, groups)
	if err != nil {
		return err
	}
	const name = "gpupack-lab"
	return clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters: map[string]*clientcmdapi.Cluster{
			name: {Server: "https://" + address, CertificateAuthorityData: a.pem()},
		},
		AuthInfos: map[string]*clientcmdapi.AuthInfo{
			name: {ClientCertificateData: c.certificate, ClientKeyData: c.key},
		},
		Contexts:       map[string]*clientcmdapi.Context{name: {Cluster: name, AuthInfo: name}},
		CurrentContext: name,
	}, path)
}
